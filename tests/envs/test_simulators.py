"""Batched simulators, and envs that can exist only once."""

import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, PPO, SAC, RLDataModule, RLError
from tests.helpers import REPLAY, ROLLOUT, SMALL, digest, fit, rows, trainer
from tests.toys import Counter

LINE = spaces.Box(-np.inf, np.inf, (1,))
SIZES = REPLAY | {"frames_per_cycle": 6, "val_episodes": 2, "frames_per_epoch": 30, "test_episodes": 2}


class LikeIsaacLab(gym.Env):
    """Two envs count to 2 and 3. It resets by itself, reuses its tensors, and cannot be made again."""

    made = 0

    def __init__(self):
        type(self).made += 1
        assert self.made == 1, "Simulation context already exists."
        self.num_envs, self.cfg = 2, types.SimpleNamespace(compute_final_obs=False)
        self.single_observation_space = spaces.Dict(policy=LINE, critic=LINE)
        self.single_action_space = spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, 2)
        self.action_space = batch_space(self.single_action_space, 2)
        self.t, self.extras = torch.zeros(2, 1), {"log": {"curriculum": 0.0}}

    def reset(self, *, seed=None, options=None):
        return {"policy": self.t.zero_(), "critic": -self.t}, self.extras

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (2, 1)
        self.t += 1
        ended = self.t[:, 0] == torch.tensor([2, 3])
        if ended.any() and getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {"policy": self.t.clone(), "critic": -self.t}
        self.t[ended] = 0
        terminated, truncated = ended & torch.tensor([True, False]), ended & torch.tensor([False, True])
        return {"policy": self.t, "critic": -self.t}, torch.ones(2), terminated, truncated, self.extras


@pytest.mark.parametrize("given", ["class", "object"])
def test_isaac_labs_interface(given, monkeypatch):
    monkeypatch.setattr(LikeIsaacLab, "made", 0)
    agent = SAC(**SMALL)
    data, fitted = fit(agent, LikeIsaacLab if given == "class" else LikeIsaacLab(), 60, **SIZES)
    stored = rows(data)
    assert (stored["next", "observation", "policy"] == stored["observation", "policy"] + 1).all()
    assert stored["next", "observation", "policy"][stored["next", "terminated"]].unique().tolist() == [2]
    assert fitted.callback_metrics["val/return"] == 2.5
    assert fitted.test(agent, data, verbose=False)[0]["test/return"] == 2.5
    first, second = (agent.act({"policy": np.ones(1), "critic": np.full(1, hidden)}) for hidden in (0.0, 9.0))
    assert first == second


def test_a_simulator_without_final_observations_can_be_tested_but_not_learnt_from(monkeypatch):
    monkeypatch.setattr(LikeIsaacLab, "made", 0)
    env = LikeIsaacLab()
    del env.cfg.compute_final_obs
    data = RLDataModule(env, total_frames=60, test_episodes=2)
    assert trainer().test(SAC(**SMALL), data, verbose=False)[0]["test/return"] == 2.5
    with pytest.raises(RLError, match=r"no final_obs at a truncation.*frame 5"):
        fit(SAC(**SMALL), env, 60, **SIZES)


def test_maniskills_own_wrapper():
    wrappers = pytest.importorskip("mani_skill.vector.wrappers.gymnasium")

    class Task(gym.Env):
        """Stands in for a task's physics: two envs count to 2 and 3."""

        num_envs, device, reconfiguration_freq = 2, torch.device("cpu"), 0
        single_observation_space, single_action_space = LINE, spaces.Box(-1, 1, (1,))
        observation_space, action_space = (batch_space(s, 2) for s in (LINE, single_action_space))

        def __init__(self):
            self.elapsed_steps = torch.zeros(2)

        def reset(self, *, seed=None, options=None):
            self.elapsed_steps[(options or {}).get("env_idx", slice(None))] = 0
            return self.elapsed_steps[:, None].clone(), {}

        def step(self, action):
            self.elapsed_steps += 1
            ended = self.elapsed_steps == torch.tensor([2, 3])
            return (
                self.elapsed_steps[:, None].clone(),
                torch.ones(2),
                ended & False,
                ended,
                {"success": ended},
            )

    options = SIZES | {"info_metrics": {"success": "last"}}
    data, fitted = fit(SAC(**SMALL), lambda: wrappers.ManiSkillVectorEnv(Task()), 60, **options)
    stored = rows(data)
    assert (stored["next", "observation"] == stored["observation"] + 1).all()
    assert [fitted.callback_metrics[name] for name in ("val/return", "train/success")] == [2.5, 1]


@pytest.mark.filterwarnings("ignore")
def test_a_maniskill_task_by_its_id():
    """Its own tasks need a GPU to build their scenes, so this one has a robot and nothing to draw."""
    empty = pytest.importorskip("mani_skill.envs.tasks.empty_env").EmptyEnv
    from mani_skill.utils.registration import register_env

    @register_env("TurnBase-v1", max_episode_steps=4)
    class TurnBase(empty):
        SUPPORTED_REWARD_MODES = ("dense",)

        def _initialize_episode(self, env_idx, options):
            self.agent.reset(self.agent.keyframes["rest"].qpos)

        def compute_dense_reward(self, obs, action, info):
            return self.agent.robot.qpos[:, 0]

    physics = {"obs_mode": "state", "render_backend": "none", "sim_backend": "physx_cpu"}
    data, fitted = fit(SAC(**SMALL), "TurnBase-v1", 60, env_kwargs=physics, **SIZES)
    stored = rows(data)
    assert stored["next", "truncated"].flatten().tolist() == [False, False, False, True] * 15
    # The reward is the joint's angle, so at an episode's end it shows that the observation is the final one.
    assert torch.equal(stored["next", "observation"][:, 0], stored["next", "reward"][:, 0])
    assert stored["next", "reward"][3::4].all() and not stored["observation"][::4, 0].any()
    assert fitted.callback_metrics["val/length"] == 4


class Port(Counter):
    """Only one can be open at a time."""

    is_taken = False

    def __init__(self):
        super().__init__(length=7)
        if Port.is_taken:
            raise OSError("Address already in use")
        Port.is_taken = True

    def close(self):
        Port.is_taken = False


@pytest.fixture(autouse=True)
def free_port(monkeypatch):
    monkeypatch.setattr(Port, "is_taken", False)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_shared_env_trains_validates_tests_and_resumes_exactly():
    def run(path=None):
        savers = [ModelCheckpoint("saved", "{step}", every_n_train_steps=7, save_top_k=-1)]
        savers += [ModelCheckpoint("saved", "{epoch}", save_top_k=-1)]
        options = {"callbacks": savers, "num_sanity_val_steps": 2}
        return (agent := DQN(**SMALL)), *fit(
            agent, Port, 90, path, options, share_env=True, env_replay_limit=100, **SIZES
        )

    agent, data, fitted = run()
    stored = rows(data)
    assert (stored["next", "observation"] == stored["observation"] + 1).all()
    # Each validation cuts the open episode, two steps in, and that is a truncation.
    assert stored["next", "truncated"].flatten().nonzero().flatten().tolist() == [29, 59, 89]
    assert stored["observation"][30] == 0
    assert fitted.callback_metrics["val/return"] == fitted.callback_metrics["train/return"] == 7
    assert fitted.test(agent, data, verbose=False)[0]["test/return"] == 7
    assert not Port.is_taken
    for path in ("step=7.ckpt", "epoch=0.ckpt", "epoch=1.ckpt"):
        assert digest(run(f"saved/{path}")[0]) == digest(agent)


def test_an_env_that_cannot_be_made_twice_suggests_sharing():
    with pytest.raises(RLError, match=r"Address already in use.*share_env=True"):
        fit(DQN(**SMALL), Port, 60, **SIZES)


def test_an_env_object_is_shared_and_stays_open():
    agent, env = PPO(**SMALL), Port()
    _, fitted = fit(agent, env, 64, val_episodes=1, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    assert Port.is_taken
    data = RLDataModule(env, total_frames=1)
    assert trainer().test(PPO.load_from_checkpoint("a.ckpt"), data, verbose=False)[0]["test/return"] == 7


@pytest.mark.parametrize("option", [{"num_envs": 2}, {"workers": 1}, {"val_envs": {"other": {}}}])
def test_what_needs_a_second_env_is_refused(option):
    with pytest.raises(RLError, match=f"{next(iter(option))}.*exists only once"):
        fit(DQN(**SMALL), Port, 60, share_env=True, **SIZES | option)
