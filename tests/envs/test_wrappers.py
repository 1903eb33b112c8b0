"""Envs and wrappers that could only be guessed at, or would change a score."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from lightning_rl import DQN, RLError
from lightning_rl.envs.wrappers import time_limit
from tests.helpers import REPLAY, SMALL, fit, rows
from tests.toys import Counter


def run(env, **options):
    return fit(DQN(**SMALL), env, 60, **REPLAY | options)


class ResetsAtOnce(VectorEnv):
    """Pays 1, 2 and 3, and resets in its last step."""

    num_envs, single_observation_space, single_action_space = 2, spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        paid, self.t = self.t + 1, (self.t + 1) % 3
        info = {} if self.t else {"final_obs": np.full((2, 1), 3)}
        return np.full((2, 1), self.t), np.full(2, paid), False, not self.t, info


def test_a_vector_env_must_say_when_it_resets():
    for metadata in ({}, {"autoreset_mode": "same"}):
        with pytest.raises(RLError, match=r"ResetsAtOnce must say.*autoreset_mode"):
            run(ResetsAtOnce, env_kwargs={"metadata": metadata})
    _, trainer = run(ResetsAtOnce, env_kwargs={"metadata": {"autoreset_mode": "SameStep"}})
    assert trainer.callback_metrics["train/return"] == 6


@pytest.mark.parametrize("name", ["single_observation_space", "single_action_space", "num_envs"])
def test_a_vector_env_that_lacks_an_attribute(name):
    with pytest.raises(RLError, match=f"ResetsAtOnce has no {name}"):
        run(ResetsAtOnce, env_kwargs={name: None})


def test_an_env_without_spaces():
    with pytest.raises(RLError, match="Env has no observation_space"):
        run(gym.Env)


def normalized():
    return wrappers.NormalizeObservation(Counter())


def scaled():
    return wrappers.NormalizeReward(Counter())


def pair(make=Counter):
    return SyncVectorEnv([make] * 2)


@pytest.mark.parametrize(
    "options",
    [
        {"env": Counter, "wrappers": ["NormalizeObservation", "RecordEpisodeStatistics"]},
        {"env": normalized, "action_repeat": 2},
        {"env": lambda: pair(normalized)},
        {"env": lambda: VectorWrapper(wrappers.vector.NormalizeObservation(pair()))},
        {"env": Counter, "val_envs": {"a": {"env": normalized}}},
    ],
)
def test_moving_statistics_of_observations_are_refused(options):
    with pytest.raises(RLError, match=r"NormalizeObservation.*normalize_observations"):
        run(**options, val_episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "advice"), [(normalized, "observations"), (scaled, "rewards")])
def test_normalizers_in_other_processes_are_refused(make, advice):
    env = AsyncVectorEnv([make] * 2, context="spawn")
    try:
        with pytest.raises(RLError, match=f"normalize_{advice}"):
            run(env)
    finally:
        env.close()


def test_frozen_statistics_are_part_of_the_env():
    def frozen():
        env = normalized()
        env.obs_rms.mean, env.obs_rms.var, env.update_running_mean = np.ones(1), np.full(1, 4), False
        return env

    assert rows(run(frozen)[0])["observation"][:3].flatten().tolist() == [-0.5, 0, 0.5]


CLIPPED = functools.partial(wrappers.ClipReward, max_reward=0.5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"env": Counter, "wrappers": ["NormalizeReward"]}, 3),
        ({"env": scaled, "wrappers": [CLIPPED], "action_repeat": 2}, 3),
        ({"env": Counter, "wrappers": [CLIPPED, "NormalizeReward"]}, 1.5),
        ({"env": lambda: VectorWrapper(pair(scaled))}, 3),
        ({"env": lambda: wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(pair()), 0, 0.5)}, 3),
    ],
)
def test_scores_are_not_normalised(options, expected):
    data, trainer = run(**options, val_episodes=2)
    assert trainer.callback_metrics["val/return"] == expected
    assert trainer.test(trainer.lightning_module, data, verbose=False)[0]["test/return"] == expected


def test_a_shared_env_goes_on_normalising_what_it_trains_on():
    data, trainer = run(env := scaled(), val_episodes=2, frames_per_epoch=20)
    assert trainer.callback_metrics["val/return"] == 3
    assert env.return_rms.count == pytest.approx(60, abs=0.01)
    assert (rows(data)["next", "reward"] != 1).all()


def test_the_time_limit_that_an_env_declares():
    envs = [Counter(), wrappers.TimeLimit(Counter(), 20_000), gym.make_vec("CartPole-v1", 2)]
    assert [time_limit(env) for env in envs] == [0, 20_000, 500]
