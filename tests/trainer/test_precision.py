"""`bf16-true` holds frozen weights in bfloat16, and learns as `bf16-mixed` does."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch import nn

from lightning_rl import DQN, PPO, RLError, RLModule, export
from tests.helpers import REPLAY, ROLLOUT, SMALL, Midway, assert_same, data_for, fit, trainer


class Rounded(nn.Module):
    """A frozen encoder whose weights bfloat16 can hold. Its attention reads a layer without calling it."""

    def __init__(self, space):
        super().__init__()
        self.embed, self.norm = nn.Linear(space.size, 8), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        rounded(self)

    def forward(self, x):
        x = self.norm(self.embed(x).float())[:, None]
        return self.attention(x, x, x, need_weights=False)[0][:, 0]


class Adapted(nn.Module):
    """Frozen layers beside a trained one."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base, self.table = rounded(nn.Linear(inputs, outputs)), rounded(nn.Embedding(1, outputs))
        self.adapter = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.table(torch.zeros_like(x[:, 0], dtype=torch.long)) + self.base(x) + self.adapter(x)


def rounded(module):
    return module.requires_grad_(False).bfloat16().float()


def run(cls, precision="bf16-true", ckpt_path=None, max_steps=-1, callbacks=(), **data):
    agent = cls(encoders={"observation": Rounded}, network=Adapted, lr=0.01)
    options = {"precision": precision, "max_steps": max_steps, "callbacks": [*callbacks]}
    sizes = ROLLOUT if cls.on_policy else REPLAY
    fit(agent, "CartPole-v1", 96, ckpt_path, options | {"enable_checkpointing": False}, **sizes | data)
    return agent


def widened(agent):
    return copy.deepcopy(agent).float()


def test_only_frozen_weights_are_narrow_and_learning_is_that_of_mixed_precision():
    agent = run(DQN, learning_starts=92, updates_per_frame=4)  # Nothing acts until the updates.
    narrow = {name for name, p in agent.named_parameters(remove_duplicate=False) if p.dtype == torch.bfloat16}
    layers = {"embed", "out_proj", "base", "table"}
    assert narrow == {name for name in agent.state_dict() if layers & {*name.split(".")}}
    assert "target.network.body.base.weight" in narrow
    states = agent.trainer.optimizers[0].state.values()
    assert {state["exp_avg"].dtype for state in states} == {torch.float32}
    rows = agent.trainer.datamodule.buffer.sample(1)
    assert rows["observation"].dtype == rows["next", "reward"].dtype == torch.float32

    def learnt(precision):
        dqn = DQN(encoders={"observation": Rounded}, network=Adapted, lr=0.01, epsilon=1.0, target_every=3)
        fit(dqn, "CartPole-v1", 80, None, {"precision": precision}, **REPLAY)
        return widened(dqn)

    assert_same(learnt("bf16-true"), learnt("bf16-mixed"))


@pytest.mark.parametrize("cls", [PPO, DQN])
def test_it_acts_resumes_tests_and_loads(cls):
    whole = run(cls)
    run(cls, max_steps=2 if cls is PPO else 14).trainer.save_checkpoint("a.ckpt")
    assert_same(widened(run(cls, ckpt_path="a.ckpt")), widened(whole))
    whole.trainer.save_checkpoint("b.ckpt")
    assert_same(loaded := RLModule.load_from_checkpoint("b.ckpt"), widened(whole))
    observations = torch.randn(9, 4)
    values = [agent.predict(observations)["value"] for agent in (whole, copy.deepcopy(whole), loaded)]
    assert torch.equal(values[0], values[1])
    torch.testing.assert_close(values[0], values[2], atol=0.03, rtol=0.03)
    data = data_for("CartPole-v1", 1, test_episodes=2)
    assert trainer(precision="bf16-true").test(loaded, data, verbose=False)[0]["test/return"] > 5


@pytest.mark.slow
@pytest.mark.parametrize("data", [{"asynchronous": True}, {"workers": 1}])
def test_it_collects_in_other_processes_and_exports(data):
    run(PPO, **data).trainer.save_checkpoint("a.ckpt")
    assert export("a.ckpt", "policy.pt2")


def test_what_would_lose_updates_is_refused():
    with pytest.raises(RLError, match=r"this agent has none. Use bf16-mixed"):
        fit(DQN(**SMALL), "CartPole-v1", 64, None, {"precision": "bf16-true"}, **REPLAY)
    with pytest.raises(RLError, match=r"body.base in bfloat16, .* cannot be unfrozen"):
        run(PPO, callbacks=[Midway(lambda _, agent: agent.critic.body.requires_grad_(True))])
    with pytest.raises(RLError, match="BaseFinetuning is to train later"):
        run(PPO, callbacks=[BackboneFinetuning()])
