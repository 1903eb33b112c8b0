"""What is particular to TD-MPC2. The tests of every agent cover it too."""

import pytest
import torch
from gymnasium import spaces

from lightning_rl import (
    RLError,
)
from tests import toys
from tests.helpers import (
    REPLAY,
    built,
    fit,
    sequences,
    tiny,
)


class Known(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_plans_return_on_a_known_model():
    """z counts the steps. The reward is 10 a + z, a step with a < 0 terminates, and Q is 100 z."""
    agent = built(tiny("TDMPC2", gamma=0.5)[0], spaces.Box(0, 1), spaces.Box(-1, 1))
    model, logits = agent.actor, lambda value: agent.head.encode(value).log()
    model.outcome = Known(lambda z, a: torch.cat([logits(10 * a + z[..., :1]), -a], -1))
    model.critic = Known(lambda z, a: logits(100 * z[None, ..., :1]))
    model.step = lambda z, a: z + 1
    plans = torch.tensor([[0.5, 1.0], [0.5, -1.0], [-0.5, 1.0]])[None, ..., None]
    wanted = [5 + 11 / 2 + 200 / 4, 5 - 9 / 2, -5]
    assert model.returns(torch.zeros(1, 1, 16), plans)[0].tolist() == pytest.approx(wanted, rel=1e-4)


def test_the_next_plan_starts_from_the_rest_of_the_last():
    starts = []

    def planner(horizon, size):
        def plan(value, propose, mean, explore):
            starts.append(mean.flatten().tolist())
            return torch.tensor([[[0.25], [0.5], [-1.0]]]), 0 * mean

        return Known(plan)

    agent, state = (
        built(tiny("TDMPC2", horizon=3, planner=planner)[0], spaces.Box(0, 1), spaces.Box(0, 8)),
        {},
    )
    assert [agent.act([0.0], state=own).item() for own in (state, state, {})] == [5, 5, 5]
    assert starts == [[0, 0, 0], [0.5, -1, 0], [0, 0, 0]]


def test_an_unroll_starts_again_with_each_episode():
    agent, _, sizes = tiny("TDMPC2", horizon=3)
    data, _ = fit(agent, lambda: toys.Counter(2, continuous=True), 48, **sizes | {"batch_size": 15})
    batch = sequences(agent, data, 90)
    batch = batch[batch["weight"].all(1).squeeze(-1)]
    z, _, predicted, weight = agent.unroll(batch)
    firsts = batch["observation"][:, 0, 0].tolist()
    assert {*firsts} == {0, 1}
    assert weight.squeeze(-1).tolist() == [[1, 1, 0.5] if first else [1, 0.5, 1] for first in firsts]
    wanted = torch.where(batch["restart"], agent.actor.encode(batch), predicted.roll(1, 1))
    assert torch.equal(z, wanted)


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        ({"n_step": 3}, "Pendulum-v1", "n_step does not apply to TDMPC2"),
        ({"sequence_length": 8}, "Pendulum-v1", "sequence_length does not apply"),
        ({"latent": 20}, "Pendulum-v1", "latent must be a multiple of 8"),
        ({}, "CartPole-v1", "needs Box actions"),
    ],
)
def test_refusals(options, env, message):
    with pytest.raises(RLError, match=message):
        fit(tiny("TDMPC2", **options)[0], env, 64, **REPLAY)
