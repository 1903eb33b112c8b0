"""XQC, and the weight norm and bounded returns that it brings to any agent."""

import numpy as np
import pytest
import torch

from lightning_rl import (
    DQN,
    SAC,
    XQC,
    RLError,
)
from lightning_rl.core.ranks import Ranks
from tests import toys
from tests.helpers import (
    REPLAY,
    fit,
    mlp,
    tiny,
)


def lengths(module):
    layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    return torch.cat([layer.weight.detach().norm(dim=1) for layer in layers])


def test_weight_norm_holds_in_any_agent():
    xqc, env, sizes = tiny("XQC", lr=0.1)
    fit(xqc, env, 64, **sizes)
    normed, plain = (DQN(network=mlp(weight_norm=flag), lr=0.1) for flag in (True, False))
    for agent in (normed, plain):
        fit(agent, "CartPole-v1", 64, **REPLAY)
    assert all(np.allclose(lengths(part), 1, atol=1e-5) for part in (xqc.actor, xqc.critic, normed.actor))
    assert not np.allclose(lengths(plain.actor), 1, atol=0.3)


def test_xqcs_target_normalises_by_the_batch_as_its_critic_does():
    agent, env, sizes = tiny("XQC", tau=1.0)
    batch = agent.prepare(fit(agent, env, 64, **sizes)[0].buffer.sample(16))
    _, own = agent.critic.jointly(batch, batch["action"], batch["next"], -batch["action"])
    assert torch.allclose(agent.td_values(batch, -batch["action"])[1], own, atol=1e-6)
    assert not torch.allclose(agent.target(batch["next"], -batch["action"]), own, atol=1e-2)


class Prize(toys.Counter):
    """Pays `size` on the last of 64 steps, and shows when that step has come."""

    def __init__(self, size=30.0):
        super().__init__(64, continuous=True)
        self.size = size

    def observe(self):
        return np.array([self.t == 63], np.float32)

    def step(self, action):
        observation, _, end, *rest = super().step(action)
        return observation, self.size * end, end, *rest


# One return in 64 is 30 and the others 0, so their deviation is 30 sqrt(63) / 64.
@pytest.mark.parametrize(("scaling", "value"), [({}, 30), ({"normalize_rewards": True}, 5 * 3.7206)])
def test_a_rare_reward_fits_xqcs_atoms_only_if_bounded(scaling, value):
    agent = XQC(hidden=[8], critic_hidden=[32], gamma=0.5, lr={"start": 3e-2, "end": 1e-2}, **scaling)
    fit(agent, Prize, 384, batch_size=256, learning_starts=128, frames_per_cycle=64)
    assert agent.predict({"observation": torch.ones(1, 1)})["q"].item() == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(
    ("env", "scale"),
    # The counter's returns are 1, 1.5 and 1.75: 5.6 deviations at most, or with one step none at all.
    [(lambda: Prize(-30.0), 5 / 30), (toys.Counter, 5 / 1.75), (lambda: toys.Counter(1), 5)],
)
def test_any_agent_can_bound_its_returns(env, scale):
    agent = (SAC if env().action_space.shape else DQN)(hidden=[4], gamma=0.5, normalize_rewards="bounded")
    fit(agent, env, 192, learning_starts=180, batch_size=8)
    assert agent.reward_normalizer.scale.item() == pytest.approx(scale)


def test_the_bound_leaves_spread_returns_alone_and_outlasts_a_checkpoint():
    first, second = (XQC().reward_normalizer for _ in range(2))
    first.observe(torch.tensor([-8.0, 8.0]))
    first.commit(Ranks())
    assert first.scale.item() == pytest.approx(1 / 8)
    second.load_state_dict(first.state_dict())
    second.observe(torch.zeros(198))  # The deviation falls to 0.8.
    second.commit(Ranks())
    assert second.scale.item() == pytest.approx(5 / 8)


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({}, "CartPole-v1", "XQC needs Box actions"),
        ({"normalize_rewards": "bound"}, "Pendulum-v1", "True, False or 'bounded', got 'bound'"),
        ({"critic_network": "SimBa"}, "Pendulum-v1", "critic_hidden does not apply"),
    ],
)
def test_refusals(options, env, message):
    with pytest.raises(RLError, match=message):
        fit(tiny("XQC", **options)[0], env, 64, **REPLAY)
