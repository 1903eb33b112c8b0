"""Whole jobs on an accelerator.

`main(rules, *cases)` runs them on the stand-in, and needs a process of its own.

A case is an agent's name, `extras`, `team:CASE`, a function under `tests.`, or in JSON a row of the matrix
after its number. Each is named on stderr as it starts, and on stdout once it has passed.
"""

import json
import os
import pkgutil
import sys

import numpy as np
import torch
from gymnasium import spaces
from torch.utils._pytree import tree_map

from examples import tensor_env
from lightning_rl import DQN, PPO, SAC, Objective, RLDataModule, default_callbacks
from lightning_rl.envs import layout
from lightning_rl.update import adam
from tests import toys
from tests.helpers import (
    AGENTS,
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    check_resume,
    data_for,
    fit,
    tiny,
    trainer,
    weights,
)
from tests.integration import matrix
from tests.internals import internals


def device_type(on_device):
    return "cuda" if on_device()["accelerator"] == "cuda" else "standin"


def whole_job(make, env, sizes, on_device):
    """Fit, validate, resume, test and predict. Returns the agent."""
    options = sizes | {"val_episodes": 1, "test_episodes": 1, "eval_max_steps": 3}
    _, fitted = check_resume(make, env, 64, 48 // sizes["frames_per_cycle"], on_device, **options)
    agent, data = fitted.lightning_module, fitted.datamodule
    fitted.save_checkpoint("a.ckpt")
    assert_same(type(agent).load_from_checkpoint("a.ckpt"), agent)
    assert fitted.strategy.root_device.type == device_type(on_device)
    # Only in these two is an episode sure to last until it is cut off.
    lengths = [3] if env in ("CartPole-v1", "Pendulum-v1") else [1, 2, 3]
    assert fitted.callback_metrics["val/length"].item() in lengths
    assert fitted.test(agent, data, verbose=False)[0]["test/length"] in lengths
    seen = data.buffer.sample(3)["observation"].cpu()
    if size := agent.policy.state_size:
        seen = {"observation": seen, "state": torch.zeros(3, size)}
    loader = torch.utils.data.DataLoader([seen], batch_size=None)
    (predicted,) = trainer(**on_device()).predict(agent, loader)
    assert torch.allclose(predicted["action"].float(), agent(seen).float(), atol=1e-5)
    return agent


def one_agent(name, on_device):
    options = {"normalize_observations": True, "normalize_rewards": True}
    _, env, sizes = tiny(name)
    whole_job(lambda: tiny(name, **options)[0], env, sizes, on_device)


class Resident(tensor_env.Homing):
    """An env whose tensors live on an accelerator."""

    def __init__(self, home):
        super().__init__(4)
        self.home = home

    def reset(self, **options):
        return super().reset(**options)[0].to(self.home), {}

    def step(self, actions):
        assert actions.device.type == self.home
        return tree_map(lambda tensor: tensor.to(self.home), super().step(actions.cpu()))


def extras(on_device):
    there = {"acting_device": "learner", "buffer_device": "learner"}
    for place in ({}, there):
        whole_job(lambda: PPO(**SMALL), "FrozenLake-v1", ROLLOUT | place, on_device)
        sizes = REPLAY | place | {"priority_alpha": 0.5}
        whole_job(lambda: DQN(n_step=2, **SMALL), "CartPole-v1", sizes, on_device)
    home = device_type(on_device)
    for place, device in (("cpu", "cpu"), ("learner", home)):
        sizes = ROLLOUT | {
            "buffer_device": place,
            "acting_device": "cpu" if place == "learner" else "learner",
        }
        data, _ = fit(PPO(**SMALL), "CartPole-v1", 32, None, on_device(), **sizes)
        assert (
            internals(data).pipeline.buffer.draw(1, np.random.default_rng(0))["action"].device.type == device
        )
    whole_job(lambda: SAC(n_step=2, **SMALL), lambda: Resident(home), REPLAY | there, on_device)
    wide = spaces.Box(-1, 1, (2,), "float64")
    whole_job(lambda: SAC(**SMALL), lambda: toys.Any(wide, wide), REPLAY | there, on_device)

    # A seed gives the same first weights on every device.
    fit(agent := PPO(lr=0, **SMALL), "CartPole-v1", 32, None, on_device(), **ROLLOUT)
    assert torch.equal(weights(agent), weights(PPO(**SMALL).build_networks(data_for("CartPole-v1", 32))))

    class Halted(PPO):
        def objectives(self):
            return [Objective("ppo", self.loss, [self.actor], until=lambda metrics: metrics["kl"] > -1)]

    fit(halted := Halted(**SMALL), "CartPole-v1", 32, None, on_device(), **ROLLOUT)
    assert torch.equal(weights(halted), weights(agent))

    class Hooked(PPO):
        def on_before_optimizer_step(self, optimizer):
            self.critic.zero_grad()

    options = on_device() | {"callbacks": default_callbacks("saved")[:2]}
    data = RLDataModule("CartPole-v1", total_frames=64, val_episodes=1, seed=0, **ROLLOUT)
    trainer(**options).fit(hooked := Hooked(**SMALL), data)
    assert torch.equal(weights(hooked.critic), weights(agent.critic))
    assert not torch.equal(weights(hooked.actor), weights(agent.actor))
    assert sorted(os.listdir("saved")) == ["best.ckpt", "last.ckpt"]


def one_row(number, row, on_device):
    # Inductor has no backend for the stand-in, so a compiled row runs eagerly.
    row = row | {"compile": False}
    on_host = row["on_disk"] or row["pixels"] == "compact"
    there = {"acting_device": "learner", "buffer_device": "auto" if on_host else "learner"}
    matrix.check(row, on_device, **there if number % 2 else {})


def one_team(case, on_device):
    from tests.multiagent import combinations  # It needs PettingZoo.

    combinations.check(case, on_device)
    combinations.check(case, on_device, acting_device="learner", buffer_device="learner")


def main(rules, *cases):
    from tests.integration.devices import stand_in  # Only here, since it changes torch for the whole process.

    if rules == "mps":
        stand_in.RULES.no_float64 = True
        adam.UNFUSED_DEVICES.add("standin")
        layout.has_float64 = lambda device: device.type == "cpu"
    with stand_in.Dispatch():
        for case in cases:
            print(f"running {case}", file=sys.stderr)
            if case in AGENTS:
                one_agent(case, stand_in.trainer_options)
            elif case.startswith("team:"):
                one_team(case.removeprefix("team:"), stand_in.trainer_options)
            elif case == "extras":
                extras(stand_in.trainer_options)
            elif case.startswith("tests."):
                pkgutil.resolve_name(case)(stand_in.trainer_options)
            else:
                one_row(*json.loads(case), stand_in.trainer_options)
            print(f"passed {case}\n", end="", flush=True)  # One write, since ranks share the pipe.
