"""DreamerV3's losses and gradients beside those of its authors' code (the package dreamer 3.3.1, in JAX).

The expected numbers are what that code gives for the same weights, sequences and noise, with
`norm: layer1em5` and `contdisc: False`. Three departures that docs/agents.md lists were made there too: no
reward is learnt at an episode's first step, imagination starts from the real termination flag, and
Discrete actions have the paper's 1% of uniform choice.
"""

import zlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

from lightning_rl import DreamerV3
from tests.helpers import built

SEQUENCES, TIME, BINS = 3, 5, 41
UNIFORM, NORMAL = 0.37, (1.3, -0.6)  # In place of every draw of a latent, and of an action.
ACTIONS = {"Box": spaces.Box(-1, 1, (2,)), "Discrete": spaces.Discrete(3)}
#: For each kind of action.
EXPECTED = {
    "decoder_loss": (3.28405, 3.26654),
    "reward_loss": (1.43603, 1.39636),
    "continue_loss": (0.558033, 0.50422),
    "dynamics_loss": (1.01785, 1.03381),
    "representation_loss": (1.01785, 1.03381),
    "critic_loss": (1.28256, 1.41587),
    "replay_loss": (2.37919, 2.43303),
    "actor_loss": (-0.793074, -0.163262),
    "loss": (7.601, 8.28682),
    "encoder_gradient": (0.148536, 0.152801),
    "actor_gradient": (0.814576, 0.528442),
    "inputs_gradient": (1.27965, 0.920346),
    "prior_gradient": (0.210452, 0.439239),
    "posterior_gradient": (1.105, 1.18755),
    "decoder_gradient": (7.54366, 7.96341),
    "reward_model_gradient": (0.813862, 0.732749),
    "continue_model_gradient": (0.808369, 0.750361),
    "critic_gradient": (0.910423, 0.953213),
}


def drawn(name, *shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).randn(*shape)).float()


def make_agent(kind):
    rssm = {"class": "RSSM", "recurrent": 8, "blocks": 2, "hidden": 6, "latents": 3, "classes": 4}
    agent = DreamerV3(rssm=rssm, hidden=[6, 6], bins=BINS, horizon=4, gamma=0.9, entropy_coef=0.1)
    built(agent, spaces.Box(-9, 9, (3,)), ACTIONS[kind])
    with torch.no_grad():
        for name, parameter in agent.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_((0.2 if name.endswith("bias") else 0.5) * drawn(name, *parameter.shape) + is_gain)
            if parameter.shape == (BINS,):  # The far bins must be unlikely, as after training.
                parameter -= 2 * (torch.arange(BINS) - BINS // 2).abs()
        # Theirs has no such layer after the encoder.
        last = agent.actor.encoder.parts[0][1].body[-1]
        last.weight.copy_(torch.eye(6))
        last.bias.zero_()
    agent.return_scale.rate = 0
    agent.return_scale.range.fill_(3)
    return agent


def make_batch(agent, kind):
    """Each sequence starts an episode, and the first ends in a termination."""
    observation = 3 * drawn("observation", SEQUENCES, TIME + 1, 3)
    action = drawn("action", SEQUENCES, TIME + 1, 2 if kind == "Box" else 3)
    action = action if kind == "Box" else action.argmax(-1)
    first, terminated = torch.zeros(2, SEQUENCES, TIME, 1, dtype=torch.bool)
    first[:, 0] = terminated[0, -1] = True
    following = {"observation": observation[:, 1:], "terminated": terminated}
    rows = {
        "observation": observation[:, :-1],
        "previous_action": action[:, :-1],
        "action": action[:, 1:],
        "next": following | {"reward": 2 * drawn("reward", SEQUENCES, TIME, 1)},
        "actor_state": torch.zeros(SEQUENCES, TIME, agent.actor.state_size),
        "weight": torch.ones(SEQUENCES, TIME, 1),
    }
    return TensorDict(rows | {"is_first": first, "restart": first}, [SEQUENCES, TIME])


def measure(kind, monkeypatch):
    agent = make_agent(kind)
    monkeypatch.setattr(torch, "rand_like", lambda x: torch.full_like(x, UNIFORM))
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.tensor(NORMAL).expand_as(x))
    loss, metrics = agent.loss(make_batch(agent, kind))
    found = {name: value.item() for name, value in metrics.items() if name.endswith("_loss")}
    loss.backward()
    rssm = agent.actor.rssm
    parts = {"encoder": agent.actor.encoder.parts[0][1].body[0], "actor": agent.actor.actor}
    parts |= {"inputs": rssm.inputs, "prior": rssm.predictor, "posterior": rssm.corrector}
    parts |= {name: getattr(agent, name) for name in ("decoder", "reward_model", "continue_model", "critic")}
    norms = {
        name: torch.cat([p.grad.flatten() for p in part.parameters()]).norm() for name, part in parts.items()
    }
    return found | {"loss": loss.item()} | {f"{name}_gradient": norm.item() for name, norm in norms.items()}


@pytest.mark.parametrize("kind", ACTIONS)
def test_losses_and_gradients_are_the_authors(kind, monkeypatch):
    expected = {name: values[[*ACTIONS].index(kind)] for name, values in EXPECTED.items()}
    assert measure(kind, monkeypatch) == pytest.approx(expected, rel=1e-4)
