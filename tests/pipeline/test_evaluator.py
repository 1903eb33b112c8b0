"""Evaluation in other envs, its interval, and numbers from `info`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, PPO, RLDataModule, RLError
from lightning_rl.core.statistics import margin
from tests.helpers import REPLAY, ROLLOUT, SMALL, assert_same, fit, mostly_slow
from tests.toys import Counter, Match


def lengths(**given):
    return {name: {"env_kwargs": {"length": length}} for name, length in given.items()}


def results(data, trainer):
    return trainer.test(trainer.lightning_module, data, verbose=False)[0]


def test_each_env_has_its_own_return_and_the_stage_their_mean():
    others = {"val_envs": lengths(a=2, b=6), "test_envs": lengths(c=5, d=9), "val_episodes": 3}
    others["test_envs"]["e"] = {"wrappers": [{"class": "TimeLimit", "max_episode_steps": 1}]}
    data, trainer = fit(PPO(**SMALL), Counter, 32, **ROLLOUT | others)
    logged = trainer.callback_metrics
    assert [logged[f"{name}/return"] for name in ("train", "val/a", "val/b", "val")] == [3, 2, 6, 4]
    tested = results(data, trainer)
    assert [tested[f"test/{name}return"] for name in ("c/", "d/", "e/", "")] == [5, 9, 1, 5]


def test_other_envs_leave_training_alone():
    agents = [PPO(**SMALL), PPO(**SMALL)]
    for agent, others in zip(agents, (None, {"again": {}}), strict=True):
        fit(agent, "CartPole-v1", 96, val_envs=others, val_episodes=2, frames_per_epoch=32, **ROLLOUT)
    assert_same(agents[0], agents[1])


class Contrary(Match):
    def score(self, action):
        return 1 - super().score(action)


def test_the_best_checkpoint_is_chosen_on_the_held_out_env():
    saver, others = ModelCheckpoint(monitor="val/return", mode="max"), {"contrary": {"env": Contrary}}
    options = {"val_envs": others, "val_episodes": 20, "frames_per_epoch": 32, "learning_starts": 64}
    data, trainer = fit(DQN(lr=0.02, **SMALL), Match, 256, None, {"callbacks": [saver]}, **REPLAY | options)
    assert (trainer.callback_metrics["val/return"], results(data, trainer)["test/return"]) == (0, 1)
    assert saver.best_model_score > 0


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"env_kwargs": {"length": 2}}, "test_envs must give a name to each env"),
        ({"a": {"env_kwarg": {}}}, r"test_envs\.a: env_kwarg .* Did you mean env_kwargs"),
        ({"a": {"env_kwargs": {"lenght": 2}}}, r"test_envs\.a: env_kwargs.*lenght"),
        ({"a": {"env": "CartPole-v1"}}, r"test_envs\.a: the agent cannot act in it"),
    ],
)
def test_a_mistake_in_a_test_env_is_found_before_training(others, message):
    with pytest.raises(RLError, match=message):
        fit(agent := PPO(**SMALL), Counter, 32, test_envs=others, **ROLLOUT)
    assert agent.frames == 0


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.7062), (3, 4.3027), (10, 2.2622), (1001, 1.9623)])
def test_the_margin_is_students(count, quantile):
    values = np.arange(float(count))
    assert margin(values) == pytest.approx(quantile * values.std(ddof=1) / count**0.5, rel=1e-4)


def test_the_interval_of_a_test_return():
    class Rising(Counter):
        episodes = 0

        def step(self, action):
            self.episodes += 1
            return self.observe(), self.episodes, True, False, {}

    tested = results(*fit(PPO(**SMALL), Rising, 32, test_episodes=3, **ROLLOUT))
    # 1, 2 and 3 have a standard error of 0.57735, and Student's quantile is 4.3027.
    found = [tested[f"test/return{end}"] for end in ("_low", "", "_high")]
    assert found == pytest.approx([-0.4841, 2, 4.4841], abs=1e-3)


class Reporting(Counter):
    """Its four steps have t = 1 to 4, and only the even ones a fee."""

    def __init__(self):
        super().__init__(length=4)

    def step(self, action):
        *step, _ = super().step(action)
        info = dict.fromkeys(("a", "b", "c"), self.t) | {"rewards": {"speed": self.t, "t": self.t}}
        return *step, info | ({} if self.t % 2 else {"fee": self.t})


METRICS = {"a": "sum", "b": "max", "c": "min", "rewards.speed": "mean", "rewards.t": "last", "fee": "mean"}
EXPECTED = [10, 4, 1, 2.5, 4, 3]


def vector(mode):
    return {"env": functools.partial(gym.vector.SyncVectorEnv, [Reporting] * 2, autoreset_mode=mode)}


WAYS = {"inline": {}, "next": vector("NextStep"), "same": vector("SameStep"), "repeat": {"action_repeat": 2}}
WAYS |= {"workers": {"workers": 1}, "asynchronous": {"asynchronous": True}}


@pytest.mark.parametrize("way", mostly_slow(WAYS, ["inline", "next", "same", "repeat"]))
def test_info_metrics_cover_whole_episodes(way):
    options = {"env": Reporting, "num_envs": 2, "info_metrics": METRICS, "val_episodes": 3} | WAYS[way]
    data, trainer = fit(DQN(**SMALL), frames=48, **REPLAY | {"frames_per_cycle": 6} | options)
    for stage, found in (("train", trainer.callback_metrics), ("val", trainer.callback_metrics)):
        assert [found[f"{stage}/{name}"] for name in METRICS] == EXPECTED
    assert [results(data, trainer)[f"test/{name}"] for name in METRICS] == EXPECTED


def test_an_episodes_sum_outlasts_a_resume():
    options = REPLAY | {"frames_per_cycle": 2, "learning_starts": 0, "info_metrics": {"a": "sum"}}
    fit(DQN(**SMALL), Reporting, 4, None, {"max_steps": 1}, **options)[1].save_checkpoint("a.ckpt")
    assert fit(DQN(**SMALL), Reporting, 4, "a.ckpt", **options)[1].callback_metrics["train/a"] == 10


def test_mistakes_in_info_metrics():
    with pytest.raises(RLError, match="info_metrics: a must be one of sum, mean"):
        RLDataModule(Reporting, total_frames=1, info_metrics={"a": "total"})
    with pytest.raises(RLError, match=r"rewards\.sped.*Did you mean rewards\.speed"):
        fit(PPO(**SMALL), Reporting, 32, info_metrics={"rewards.sped": "mean"}, **ROLLOUT)
