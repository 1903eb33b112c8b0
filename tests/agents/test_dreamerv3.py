"""What is particular to DreamerV3. The tests of every agent cover it too."""

import pytest
import torch

from lightning_rl import (
    RLError,
    by_observation,
)
from tests import toys
from tests.helpers import (
    REPLAY,
    able,
    data_for,
    fit,
    score,
    sequences,
    tiny,
)

FAST = {"lr": {"start": 1e-2, "end": 1e-3}}


def test_dreamer_learns_on_the_states_that_it_acted_on(monkeypatch):
    """With the likeliest latents in place of drawn ones, replaying an episode gives its stored states."""
    agent, _, sizes = tiny("DreamerV3", lr=0, sequence_length=8)
    agent.build_networks(data_for(env := "CartPole-v1", 1, **sizes))
    draw = agent.actor.rssm._draw
    monkeypatch.setattr(agent.actor.rssm, "_draw", lambda log_probs, sample: draw(log_probs, False))
    data, _ = fit(agent, env, 100, **sizes | {"learning_starts": 96, "env_kwargs": {"max_episode_steps": 5}})
    batch = sequences(agent, data, 160)
    states, _ = agent.actor.observe(steps := by_observation(batch))
    rows = agent.prepare(data.buffer.sample(4000))
    after = agent.actor.perceive(rows, sample=False)
    same = (steps["observation"].flatten(0, 1)[:, None] == rows["observation"]).all(-1)
    found = same.any(1)  # Not the final observations, on which nobody acts.
    assert 100 < found.sum() < len(found)
    assert torch.allclose(states.flatten(0, 1)[found], after[same.int().argmax(1)[found]], atol=1e-5)


def test_dreamers_actor_and_imagined_critic_leave_the_world_model_alone():
    agent, env, sizes = tiny("DreamerV3", **FAST)
    _, metrics = agent.loss(sequences(agent, fit(agent, env, 64, **sizes)[0], 16))
    parts = {"rssm": agent.actor.rssm, "actor": agent.actor.actor, "critic": agent.critic}

    def moved(loss):
        def moves(part):
            found = torch.autograd.grad(loss, [*part.parameters()], retain_graph=True, materialize_grads=True)
            return any(gradient.any() for gradient in found)

        return {name for name, part in parts.items() if moves(part)}

    found = {name: moved(metrics[f"{name}_loss"]) for name in ("actor", "critic", "replay", "reward")}
    assert found == {
        "actor": {"actor"},
        "critic": {"critic"},
        "replay": {"critic", "rssm"},
        "reward": {"rssm"},
    }


class Answered(toys.Cue):
    """Its final observation shows the sign again, too late to act on, so a model has reason to keep it."""

    def step(self, action):
        observation, reward, end, *rest = super().step(action)
        return self.observe() / 2 if end else observation, reward, end, *rest


@pytest.mark.slow
def test_dreamer_remembers():
    agent, sizes = able("DreamerV3", free_nats=0.1, sequence_length=12)  # The sign is worth 0.7 nats.
    assert score(agent, Answered, 1300, **sizes | {"batch_size": 192}) == 1


@pytest.mark.parametrize(
    ("options", "env", "data", "message"),
    [
        ({"memory": "GRU"}, "CartPole-v1", {}, "memory does not apply to DreamerV3"),
        ({"rssm": {"class": "RSSM", "size": 3}}, "CartPole-v1", {}, "rssm: RSSM .*'size'"),
        ({}, toys.Masked, {"action_mask": "legal"}, "action_mask: DreamerV3 cannot"),
        ({}, "CartPole-v1", {"priority_alpha": 0.5}, "priority_alpha needs"),
    ],
)
def test_refusals(options, env, data, message):
    with pytest.raises(RLError, match=message):
        fit(tiny("DreamerV3", **options)[0], env, 64, **REPLAY | data)
