"""A resume or a restart repeats nothing in an env that may be a real machine."""

import functools

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from lightning_rl import DQN, RLError
from tests.helpers import REPLAY, SMALL, digest, fit
from tests.toys import Counter, Faulty

DONE = []


class Arm(Counter):
    """Notes what it is made to do. With `noise`, its sensor never reads the same twice."""

    def __init__(self, noise=0.0, nondeterministic=False):
        super().__init__(length=25)
        self.noise, self.spec = noise, EnvSpec("Arm-v0", nondeterministic=nondeterministic)

    def observe(self):
        return super().observe() + self.noise * np.random.default_rng().random(1, np.float32)

    def step(self, action):
        DONE.append("step")
        return super().step(action)

    def grip(self):
        DONE.append("grip")


class Calling(L.Callback):
    def __init__(self, *call):
        self.call = call

    def on_train_batch_end(self, trainer, agent, *_):
        if agent.frames == 4:
            trainer.datamodule.call_envs(*self.call)


def run(env, frames, path=None, callbacks=(), **options):
    DONE.clear()
    agent, with_trainer = (
        DQN(epsilon=0.3, **SMALL),
        {"callbacks": [*callbacks], "enable_checkpointing": False},
    )
    _, trainer = fit(agent, env, frames, path, with_trainer, **REPLAY | options)
    if path is None:
        trainer.save_checkpoint("a.ckpt")
    return digest(agent)


def arm(is_vector, **options):
    make = functools.partial(Arm, **options)
    return (lambda: VectorWrapper(SyncVectorEnv([make], autoreset_mode="SameStep"))) if is_vector else make


MACHINES = [{"noise": 0.01}, {"nondeterministic": True}]


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_no_old_action_is_taken_in_a_machine(machine, is_vector):
    run(arm(is_vector, **machine), 60)
    with pytest.warns(UserWarning, match="could not be restored"):
        run(arm(is_vector, **machine), 64, "a.ckpt")
    assert DONE == ["step"] * 4


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("machine", MACHINES, ids=str)
def test_no_old_call_is_made_in_a_machine(machine, is_vector):
    env = arm(is_vector, **machine)
    run(env, 60, callbacks=[Calling("grip")])
    for change in ({}, {"seed": 1}):
        with pytest.raises(RLError, match=r"call_envs.*real machine.*env_replay_limit=0"):
            run(env, 64, "a.ckpt", **change)
        assert not DONE
    with pytest.warns(UserWarning) as caught:
        run(env, 64, "a.ckpt", env_replay_limit=0)
    assert any("call_envs (grip) are not repeated" in str(warning.message) for warning in caught)
    assert DONE == ["step"] * 4


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_simulator_gets_its_calls_and_actions_again(is_vector):
    whole = run(arm(is_vector), 80)
    run(arm(is_vector), 60, callbacks=[Calling("grip")])
    assert run(arm(is_vector), 80, "a.ckpt") == whole
    assert DONE.count("grip") == 1


class Drifting(gym.ObservationWrapper):
    """Its own state shapes the first observation of each episode."""

    def reset(self, **options):
        self.count = getattr(self, "count", 0)
        return super().reset(**options)

    def observation(self, observation):
        self.count += 1
        return observation + self.count / 100

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("stop", [4, 60])
@pytest.mark.filterwarnings("ignore:learning_starts is not below", "ignore:The run ended at frame 4")
def test_a_wrappers_own_state_is_rewound_before_the_first_observation_is_compared(stop):
    whole = run("CartPole-v1", 80, wrappers=[Drifting])
    run("CartPole-v1", stop, wrappers=[Drifting])
    assert run("CartPole-v1", 80, "a.ckpt", wrappers=[Drifting]) == whole


@pytest.mark.slow
def test_a_worker_is_not_replaced_if_its_calls_may_not_be_repeated(tmp_path):
    env, options = functools.partial(Faulty, "die", tmp_path / "once"), {"workers": 1, "worker_restarts": 1}
    with pytest.raises(RLError, match=r"not replaced.*env_replay_limit=0"):
        run(env, 60, callbacks=[Calling("observe")], env_replay_limit=0, **options)
