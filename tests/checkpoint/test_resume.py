import json
import pathlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import VectorWrapper
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, Postproc, RLDataModule
from tests import toys
from tests.checkpoint import runs
from tests.helpers import REPLAY, SMALL, digest, fit, mostly_slow, python, rows, trainer
from tests.internals import engine_of, internals

QUICK = ["PPO", "CrossQ", "Rainbow"]


@pytest.mark.parametrize("cases", mostly_slow([QUICK, [c for c in runs.CASES if c not in QUICK]], [QUICK]))
def test_resuming_in_a_new_process_is_bit_identical(cases):
    unbroken = {case: runs.stop_everywhere(case) for case in cases}
    pathlib.Path("plan.json").write_text(json.dumps({c: paths for c, (_, paths) in unbroken.items()}))
    python("-m", "tests.checkpoint.runs")
    resumed = json.loads(pathlib.Path("results.json").read_text())
    assert resumed == {case: dict.fromkeys(paths, end) for case, (end, paths) in unbroken.items()}


def run(env, ckpt_path=None, steps=-1, frames=160, agent=None, **options):
    agent = agent or DQN(**SMALL)
    data, fitted = fit(agent, env, frames, ckpt_path, {"max_steps": steps}, **REPLAY | options)
    if ckpt_path is None:
        fitted.save_checkpoint("a.ckpt")
    return agent, data


class Noisy(toys.Counter):
    """Its state comes from the OS, so taking the same actions again does not restore it."""

    def observe(self):
        return np.random.default_rng().random(1, np.float32)


class Robot(toys.Counter):
    steps = 0

    def step(self, action):
        Robot.steps += 1
        return super().step(action)


class Saving(Robot):
    def state_dict(self):
        return {"t": np.int64(self.t), "unused": np.eye(2, dtype=np.uint32)}

    def load_state_dict(self, state):
        assert np.array_equal(state["unused"], np.eye(2))
        self.t = state["t"]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"num_envs": 4, "vectorize": "native"}),
        (lambda: VectorWrapper(gym.make_vec("CartPole-v1", 2, "sync")), {}),
        (lambda: gym.wrappers.TimeLimit(Saving(99), 7), {"env_replay_limit": 0}),
        ("CartPole-v1", {"priority_alpha": 0.6, "buffer_size": 50}),
    ],
)
def test_other_kinds_of_env_and_replay_resume_exactly(env, options):
    assert is_exact(env, **options)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("cls", "limit"), [(Noisy, 100), (Robot, 0), (Robot, 5)])
def test_an_env_that_cannot_be_restored_is_truncated(cls, limit, n_step):
    options = {"env_replay_limit": limit, "num_envs": 2, "frames": 80}
    run(lambda: cls(99), steps=15, agent=DQN(n_step=n_step, **SMALL), **options)
    Robot.steps = 0
    with pytest.warns(UserWarning, match="2 of 2 envs could not be restored") as caught:
        _, data = run(lambda: cls(99), "a.ckpt", agent=DQN(n_step=n_step, **SMALL), **options)
    assert sum("restored" in str(warning.message) for warning in caught) == 1
    assert Robot.steps == (20 if cls is Robot else 0)
    first = rows(data)[: 41 - n_step]
    assert first["next", "truncated"].flatten().nonzero().flatten().tolist() == [*range(30 - n_step, 30)]
    assert first["next", "reward"][29] == 1


def test_a_larger_budget_extends_the_run():
    whole, _ = run("CartPole-v1", agent=DQN(epsilon=0.3, **SMALL))
    run("CartPole-v1", frames=60, agent=DQN(epsilon=0.3, **SMALL))
    assert run("CartPole-v1", "a.ckpt", frames=60)[1].frames == 60
    assert digest(run("CartPole-v1", "a.ckpt", agent=DQN(epsilon=0.3, **SMALL))[0]) == digest(whole)


def test_schedule_on_resume():
    def agent():
        return DQN(epsilon={"start": 1, "end": 0, "frames": 1000}, **SMALL)

    run("CartPole-v1", steps=125, frames=2000, agent=agent(), updates_per_frame=0.01)
    assert run("CartPole-v1", "a.ckpt", frames=500, agent=agent())[0].epsilon.value == 0.5


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.slow
def test_without_replay_the_trained_policy_refills_and_updates_do_not_burst(weights_only):
    agent, sizes = (DQN(lr=0.01, **SMALL), REPLAY | {"frames_per_cycle": 20, "updates_per_frame": 0.05})
    _, fitted = fit(agent, toys.Match, 10_000, save_buffer=weights_only, **sizes)
    fitted.save_checkpoint("a.ckpt", weights_only=weights_only)
    assert pathlib.Path("a.ckpt").stat().st_size < 60_000
    resumed = DQN(epsilon=0, **SMALL)
    data, _ = fit(resumed, toys.Match, 10_100, "a.ckpt", **sizes)
    assert rows(data)["next", "reward"].flatten().tolist() == [1] * 100
    assert engine_of(resumed).updates == 3 + (0 if weights_only else engine_of(agent).updates)


class Bonus(Postproc):
    count = 0

    def __call__(self, chunk):
        self.count += 1
        chunk["next", "reward"] += self.count
        return chunk

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class MyData(RLDataModule):
    def __init__(self, frames):
        super().__init__("CartPole-v1", total_frames=frames, postproc=[Bonus()], val_episodes=0, **REPLAY)


class MyDQN(DQN):
    def __init__(self, width, activation=torch.nn.Tanh, **kwargs):
        super().__init__(hidden=[width], activation=activation, **kwargs)


def test_subclasses_stateful_postprocs_and_a_drawn_seed_resume():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=20, save_top_k=-1)
    trainer(callbacks=[saver]).fit(whole := MyDQN(9, torch.nn.ELU), MyData(120))
    resumed = DQN.load_from_checkpoint("saved/step=20.ckpt")
    assert (type(resumed), resumed.frames) == (MyDQN, 80)
    with pytest.warns(UserWarning, match="Be aware"):
        trainer().fit(resumed, MyData(120), ckpt_path="saved/step=20.ckpt")
    assert digest(resumed) == digest(whole)


def test_another_number_of_envs_keeps_every_row():
    _, before = run(toys.Counter, frames=60, num_envs=4, agent=DQN(n_step=2, **SMALL))
    with pytest.warns(UserWarning, match="1 ranks x 4 envs.*not exact"):
        _, after = run(toys.Counter, "a.ckpt", frames=60, agent=DQN(n_step=2, **SMALL))
    assert (len(before.buffer), len(after.buffer)) == (56, 60)
    assert rows(after)["next", "reward"].flatten().tolist() == pytest.approx([1.99, 1.99, 1] * 20)


def is_exact(env, **options):
    whole, _ = run(env, **options)
    run(env, steps=17, **options)
    return digest(run(env, "a.ckpt", **options)[0]) == digest(whole)


def native(wrapper):
    return lambda: wrapper(gym.make_vec("CartPole-v1", 2))


class Shifted(gym.Wrapper):
    """Its `state_dict` covers its own count, and not the env within."""

    count = 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.count += 1
        return observation, reward + self.count / 100, *rest

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Legacy(toys.Counter):
    """Draws from a `RandomState`, as dm_control's envs do."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()

    def observe(self):
        return self.np_random.rand(1).astype(np.float32)


EPISODIC = [{"class": "TimeLimit", "max_episode_steps": 9}, "TimeAwareObservation"]
EPISODIC += [{"class": "DelayObservation", "delay": 2}, {"class": "FrameStackObservation", "stack_size": 3}]
EPISODIC += [{"class": "StickyAction", "repeat_action_probability": 0.5, "repeat_action_duration": 3}]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"wrappers": ["NormalizeReward"], "num_envs": 2}),
        (lambda: Saving(99), {"wrappers": ["NormalizeReward", *EPISODIC], "env_replay_limit": 0}),
        ("CartPole-v1", {"wrappers": [Shifted]}),
        (lambda: Saving(7), {"wrappers": [Shifted], "env_replay_limit": 0}),
        (native(gym.wrappers.vector.NormalizeReward), {}),
        (lambda: Legacy(7), {}),
    ],
    ids=["statistics", "episodic", "own", "both own", "vector reward", "RandomState"],
)
def test_wrappers_and_generators_resume_exactly(env, options):
    assert is_exact(env, **options)


def test_a_wrappers_statistics_outlast_an_episode_that_is_lost():
    options = {"wrappers": ["NormalizeReward"], "env_replay_limit": 0}
    run("CartPole-v1", steps=17, **options)
    with pytest.warns(UserWarning, match="could not be restored"):
        _, data = run("CartPole-v1", "a.ckpt", **options)
    assert internals(data).pipeline.source.envs.envs[0].return_rms.count == pytest.approx(160, abs=0.01)


def test_any_postproc_with_a_state_dict_resumes():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, chunk):
            return chunk.set(("next", "reward"), chunk["next", "reward"] + self.count.add_(1))

    assert is_exact("CartPole-v1", postproc=[Counting])
