"""Which policy best.ckpt holds. A script decides the policy of each epoch, so the right choice is known."""

import math
import os
import pathlib
import sys
import types

import gymnasium as gym
import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from lightning_rl import PPO, RLCLI, Imitation, Lagrangian, RLModule, default_callbacks
from lightning_rl.core.seeds import derive
from tests.helpers import ROLLOUT, built, digest, fit, python

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
#: The seeds of a validation's ten episodes.
SEEN = {derive(0, "val", i) for i in range(10)}


class Arms(gym.Env):
    """One step. Arm `a` pays `pays[a]` and costs `costs[a]`.

    A pair is for the seeds in SEEN, and for others. Such a cost also varies by 1 within SEEN.
    """

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(4)

    def __init__(self, pays=(0, 1, 2, 3), luck=0.0, noise=0.0, costs=(0, 1, 2, 3)):
        self.costs = costs
        self.pays, self.luck, self.noise = [*pays, 0, 0], luck, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_seen = seed in SEEN
        self.place = sorted(SEEN).index(seed) if self.is_seen else 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        pay = np.broadcast_to(self.pays[action], 2)[int(not self.is_seen)]
        cost = np.broadcast_to(self.costs[action], 2)[int(not self.is_seen)]
        cost = cost + (-1) ** self.place * self.is_seen * isinstance(self.costs[action], tuple)
        # Luck is the same for all arms. Noise is that of all arms but the first, and sums to 0 over SEEN.
        pay = pay + self.luck * self.np_random.normal() + self.noise * (action > 0) * (-1) ** self.place
        return np.ones(1, np.float32), float(pay), True, False, {"cost": float(cost)}


def pull(agent, arm):
    with torch.no_grad():
        layer = agent.actor.network.body[-1]
        layer.weight.zero_()
        layer.bias.copy_(torch.eye(4)[arm])


class Script(L.Callback):
    def __init__(self, arms):
        self.arms = arms

    def on_train_batch_end(self, trainer, agent, *_):
        pull(agent, self.arms[agent.frames // 32 - 1])


def run(arms, agent=None, ckpt_path=None, folder="run", steps=-1, data=(), **env):
    """The arm of best.ckpt and its frames, after an epoch for each of `arms`."""
    agent = agent or PPO(hidden=[2], lr=0)
    options = {"callbacks": [Script(arms), *default_callbacks(folder)[:2]], "max_steps": steps}
    sizes = ROLLOUT | {"val_episodes": 10, "frames_per_epoch": 32, "env_kwargs": env} | dict(data)
    _, trainer = fit(agent, Arms, 32 * len(arms), ckpt_path, options, **sizes)
    assert trainer.checkpoint_callback.best_model_path == str(pathlib.Path(folder, "best.ckpt").resolve())
    assert agent.act([1.0]) == arms[agent.frames // 32 - 1]
    return held(f"{folder}/best.ckpt")


def held(path):
    best = RLModule.load_from_checkpoint(path)
    return best.act([1.0]), best.frames


def test_it_is_the_highest_and_of_equals_the_latest():
    assert run([1, 3, 2, 3, 0, 1]) == (3, 128)


def test_an_earlier_policy_must_lead_by_more_than_noise():
    # The differences from arm 0 are -1 +- 9, so their standard error is 3. Arm 2 is 4 behind.
    assert run([0, 1, 2, 3], pays=[10, 9, 6, -99], noise=9) == (1, 64)


def test_small_steps_down_do_not_add_up():
    assert run([0, 1, 2, 3], pays=[10, 8, 6, -99], noise=9) == (1, 64)


def test_a_policy_that_was_lucky_in_its_ten_episodes_loses_to_the_last():
    assert run([0, 1], pays=[(11, 5), 10], luck=20) == (1, 64)
    assert run([0, 1], pays=[11, 10], luck=20, folder="truly") == (0, 32)


@pytest.mark.parametrize("route", ["init_from", "loaded", "ckpt_path"])
@pytest.mark.parametrize(("later", "arm"), [(5, 0), ((11, 5), 0), (11, 1)], ids=["worse", "lucky", "better"])
def test_it_is_never_worse_than_the_policy_at_the_start(route, later, arm):
    run([0], folder="first")
    start, agent = "first/best.ckpt", None
    if route != "ckpt_path":
        agent = PPO.load_from_checkpoint(start) if route == "loaded" else PPO(init_from=start, lr=0)
    found = run([1, 1, 1], agent, None if agent else start, pays=[10, later], luck=20, data={"passes": 1})
    assert found[0] == arm


def limited(limit):
    return PPO(hidden=[2], lr=0, extensions=[Lagrangian(limit=limit)])


def test_it_keeps_to_a_cost_limit():
    assert run([3, 0, 1, 2, 3], limited(1)) == (1, 96)


def test_a_cost_that_is_within_the_limit_by_luck_does_not_count():
    assert run([1, 2, 3, 0], limited(2), costs=[0, 1, (1.8, 1.9), (1.8, 2.5)]) == (2, 64)


def test_where_none_keeps_to_the_limit_it_is_the_nearest_and_says_so():
    with pytest.warns(UserWarning, match="No policy kept to lagrangian/cost <= 0.5 in validation.* 1.5 over"):
        assert run([3, 2, 3], limited(0.5)) == (2, 64)


def test_a_resume_with_another_limit_chooses_anew():
    assert run([3, 1], limited(3)) == (3, 32)
    assert run([3, 1, 0], limited(1), "run/last.ckpt") == (1, 64)


def test_a_resume_in_a_changed_env_chooses_anew_and_keeps_the_old_file():
    assert run([3, 1]) == (3, 32)
    assert run([3, 1, 2, 0], ckpt_path="run/last.ckpt", pays=[-4, -2, -1, -3]) == (2, 96)
    assert held("run/earlier/0/best.ckpt") == (3, 32)
    assert {path.name for path in pathlib.Path("run").iterdir()} == {"best.ckpt", "last.ckpt", "earlier"}


def test_a_resumed_run_chooses_as_an_unbroken_one():
    arms, env = [0, 1, 2, 3], {"pays": [10, 8, 6, -99], "noise": 9}
    run(arms, steps=2, **env)
    assert run(arms, ckpt_path="run/last.ckpt", **env) == run(arms, folder="whole", **env)
    assert not pathlib.Path("run/earlier").exists()


@pytest.mark.parametrize(("env_reward", "arm"), [(0, 1), (50, 3)])
def test_imitation_chooses_by_likeness_to_the_expert_and_any_env_reward(env_reward, arm):
    ends = {"terminations": [True], "truncations": [False], "rewards": [0.0]}
    expert = [types.SimpleNamespace(observations=[[1.0], [1.0]], actions=[1], **ends)]
    agent = PPO(hidden=[2], lr=0, extensions=[Imitation(expert, env_reward=env_reward)])
    assert run([3, 1, 2], agent)[0] == arm


def test_imitation_compares_only_the_keys_that_its_discriminator_sees():
    box = spaces.Box(-9, 9, (1,))
    agent = PPO(critic_keys=["seen"], extensions=[imitation := Imitation([])])
    built(agent, spaces.Dict(seen=box, hidden=box), spaces.Discrete(2))

    def episode(seen, hidden):
        observation = {"seen": [[float(seen)]], "hidden": [[float(hidden)]]}
        outcome = {"done": [[True]], "reward": [[0.0]]}
        return TensorDict({"observation": observation, "action": [0], "next": outcome}, [1])

    imitation.expert = episode(0, 0)
    assert imitation.score(episode(0, 5)) == pytest.approx(math.log(2))
    assert imitation.score(episode(5, 0)) < math.log(2) / 2


def test_judging_files_leaves_training_alone():
    def train(callbacks):
        agent = PPO(init_from="start.ckpt", normalize_observations=True)
        sizes = ROLLOUT | {"val_episodes": 2, "frames_per_epoch": 32}
        fit(agent, "CartPole-v1", 128, None, callbacks and {"callbacks": callbacks}, **sizes)
        return digest(agent)

    fit(PPO(normalize_observations=True), "CartPole-v1", 32, **ROLLOUT)[1].save_checkpoint("start.ckpt")
    assert train(default_callbacks("run")[:2]) == train(None)


def test_the_command_tests_that_file_and_reports_its_cost(capsys):
    data = ROLLOUT | {"env": f"{__name__}.Arms", "total_frames": 96, "frames_per_epoch": 32, "seed": 0}
    model = {
        "class_path": "PPO",
        "init_args": {"hidden": [2], "extensions": [{"class": "Lagrangian", "limit": 1}]},
    }
    cli = RLCLI(
        args={"model": model, "data": data, "trainer": {"accelerator": "cpu"}},
        run=False,
        trainer_defaults={"callbacks": [Script([3, 1, 2])]},
    )
    cli.fit(model=cli.model, datamodule=cli.datamodule)
    cli.after_fit()
    printed = capsys.readouterr().out
    assert "Test return: 1.0" in printed
    assert "Test lagrangian/cost: 1 (limit: 1)" in printed


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_keep_to_a_limit_that_training_leaves(strategy):
    run([1], limited(1), folder="first")
    words = f"--model PPO --model.init_from first/best.ckpt --data.env {__name__}.Arms --data.seed 0"
    words += " --data.total_frames 128 --data.frames_per_cycle 16 --data.frames_per_epoch 32 --model.lr 0.1"
    words += f" --trainer.accelerator cpu --trainer.devices 2 --trainer.strategy {strategy}"
    limit = "--model.extensions=[{class: Lagrangian, limit: 1, rate: 0, gain: 0}]"
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    printed = python("-m", "lightning_rl", "fit", *words.split(), limit).stdout
    assert "Test lagrangian/cost: 1 (limit: 1)" in printed
    folder = "lightning_logs/version_0/checkpoints"
    assert held(f"{folder}/best.ckpt")[0] == 1 < held(f"{folder}/last.ckpt")[0]
