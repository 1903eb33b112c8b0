"""`activation_checkpointing` keeps fewer activations, and changes nothing else."""

import copy

import pytest
import torch
from torch import nn

from lightning_rl import DQN, MLP, ConfigError, ImpalaCNN, SimBa
from lightning_rl.networks.bodies import Ensemble
from lightning_rl.networks.recomputing import recompute
from lightning_rl.specs import Space
from tests.helpers import assert_same, fit, mostly_slow, tiny, trained

PICTURE = Space("Box", (3, 32, 32), "uint8", (0,), (255,))


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


NETWORKS = {
    "MLP": (lambda: MLP(16, 2, [64] * 16, dropout=0.1), (32, 16)),
    "ensemble": (lambda: Ensemble([MLP(16, 2, [64] * 16) for _ in range(2)]), (32, 16)),
    "SimBa": (lambda: SimBa(16, 2, 32, blocks=4), (32, 16)),
    "batch norm": (lambda: MLP(16, 2, [64] * 9, batch_norm=True), (32, 16)),
    "in place": (lambda: MLP(16, 2, [64] * 16, lambda: nn.ReLU(inplace=True)), (32, 16)),
    "Impala": (lambda: ImpalaCNN(PICTURE), (4, 3, 32, 32)),
    "transformer": (transformer, (8, 10, 16)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_under_half_is_kept_for_the_same_gradients_and_statistics(name):
    def run(network):
        kept, own = {}, {p.data_ptr() for p in network.parameters()}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = network(torch.randn(shape))
        network.eval()  # As when a context that set the mode has ended before the backward pass.
        output.square().sum().backward()
        return sum(size for at, size in kept.items() if at not in own), [p.grad for p in network.parameters()]

    make, shape = NETWORKS[name]
    changed = copy.deepcopy(plain := make())
    assert recompute(changed)
    changed = copy.deepcopy(changed)  # A copy must run its own layers.
    (much, expected), (little, found) = run(plain), run(changed)
    assert 0 < little < much / 2
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_same(changed, plain)


NAMES = ["PPO", "CrossQ", "DroQ", "TD3", "Rainbow", "XQC", "TDMPC2", "DreamerV3"]


@pytest.mark.parametrize("name", mostly_slow(NAMES, NAMES[:2]))
def test_a_fit_ends_with_the_same_weights(name):
    agents = [tiny(name, activation_checkpointing=on)[0] for on in (False, True)]
    for agent in agents:
        fit(agent, tiny(name)[1], 64, **tiny(name)[2])
    assert any("forward" in vars(module) for module in agents[1].modules())
    assert_same(*agents)


def test_it_is_refused_where_it_could_do_nothing():
    with pytest.raises(ConfigError, match="activation_checkpointing found nothing"):
        trained(DQN(network=nn.Linear, activation_checkpointing=True))
    with pytest.raises(ConfigError, match="activation_checkpointing would have no effect with compile"):
        DQN(activation_checkpointing=True, compile=True)


def test_a_gradient_penalty_is_the_same():
    def gradients(network):
        (slope,) = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(network.parameters()))

    x = torch.randn(8, 4, requires_grad=True)
    recompute(changed := copy.deepcopy(plain := MLP(4, 1, [8] * 4, "Tanh", batch_renorm=True)))
    torch.testing.assert_close(gradients(changed), gradients(plain))
    assert_same(changed, plain)
