"""A variant's name gives the bits of its base with the paper's settings spelt out."""

import pytest
import torch

import lightning_rl
from lightning_rl import DQN, PPO, SAC, TD3, RLModule
from tests.helpers import SMALL, assert_same, first_difference, fit, mlp, trained
from tests.internals import internals

RMSPROP = {"class": "RMSprop", "alpha": 0.99, "eps": 1e-5}
FAST = {"tau": 0.1, "exploration_noise": 0.3, "normalize_observations": True}
CROSS = {"tau": None, "actor_every": 3, "lr": 1e-3, "optimizer": {"class": "Adam", "betas": [0.5, 0.999]}}
RAINBOW = {"critic_head": {"class": "Atoms", "low": -10, "high": 10, "atoms": 51}, "dueling": True}
SPELT_OUT = {
    "A2C": (PPO, {"gae_lambda": 1, "normalize_advantages": False, "lr": 7e-4, "optimizer": RMSPROP}),
    "DDPG": (TD3, {"critics": 1, "actor_every": 1, "target_noise": 0}),
    "FastTD3": (TD3, FAST | {"critic_head": {"class": "Atoms", "low": -250, "high": 250, "atoms": 101}}),
    "TQC": (SAC, {"critic_head": {"class": "Quantiles", "quantiles": 25, "drop": 2}}),
    "CrossQ": (SAC, CROSS | {"network": mlp(batch_renorm=True)}),
    "DroQ": (SAC, {"actor_every": 20, "critic_network": mlp(dropout=0.01, layer_norm=True)}),
    "QRDQN": (DQN, {"critic_head": {"class": "Quantiles", "quantiles": 50}}),
    "Rainbow": (DQN, RAINBOW | {"n_step": 3, "epsilon": 0, "network": mlp(noisy=True)}),
}


@pytest.mark.parametrize("name", SPELT_OUT)
def test_a_variant_is_its_base_with_other_defaults(name):
    base, options = SPELT_OUT[name]
    variant = trained(getattr(lightning_rl, name)(**SMALL), frames=64, save="a.ckpt")
    sizes = {"priority_alpha": 0.5} if name == "Rainbow" else {}
    assert_same(variant, trained(base(**SMALL, **options), frames=64, **sizes))
    loaded = RLModule.load_from_checkpoint("a.ckpt")
    assert type(loaded) is type(variant)
    assert_same(loaded, variant)


def test_a2c_makes_one_update_of_each_rollout():
    data, _ = fit(lightning_rl.A2C(**SMALL), "CartPole-v1", 48, frames_per_cycle=24)
    assert (internals(data).settings.batch_size, internals(data).settings.passes) == (24, 1)


def test_rainbows_priorities_can_be_turned_off():
    def rainbow(**sizes):
        return trained(lightning_rl.Rainbow(**SMALL), frames=64, **sizes)

    base, options = SPELT_OUT["Rainbow"]
    uniform = rainbow(priority_alpha=0)
    assert_same(uniform, trained(base(**SMALL, **options), frames=64))
    assert first_difference(uniform, rainbow())


@pytest.mark.parametrize("orthogonal", [False, True])
def test_the_switch_for_orthogonal_weights(orthogonal):
    agent = trained(PPO(orthogonal_init=orthogonal, lr=0.0, **SMALL), frames=32)
    weight = next(agent.actor.parameters())
    assert torch.allclose(weight.T @ weight, 2 * torch.eye(4), atol=1e-4) == orthogonal
