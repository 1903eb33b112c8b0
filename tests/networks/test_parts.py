import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn, tensor

from lightning_rl import GRU, MLP, SAC, ImpalaCNN, KeypointCNN, NatureCNN, Target
from lightning_rl.core.ranks import Ranks
from lightning_rl.networks.bodies import Ensemble
from lightning_rl.networks.distributions import Scale, TanhGaussian
from lightning_rl.networks.encoders import Pixels
from lightning_rl.networks.heads import stochastic_head
from lightning_rl.networks.normalizers import Moments
from lightning_rl.networks.target import TargetUpdater
from lightning_rl.specs import Space
from tests.helpers import built
from tests.internals import internals


def space(gym_space):
    return Space.of(gym_space, "space")


def test_tanh_saturation():
    gaussian = TanhGaussian(tensor([20.0]), tensor([0.0]), Scale(space(spaces.Box(-1, 1))))
    assert gaussian.sample_with_log_prob(tensor([0.0]))[1].item() == pytest.approx(37.69, abs=0.01)


def test_joint_distribution_agrees_with_torchs():
    multi = spaces.MultiDiscrete([2, 3], start=[5, -1])
    head = stochastic_head(space(spaces.Tuple([multi, spaces.Box(2, 10, (2,))])), log_std=-0.5)
    outputs = torch.randn(4, 7)
    joint = head(outputs)
    action = joint.sample()
    parts = [distributions.Categorical(logits=x) for x in (outputs[:, :2], outputs[:, 2:5])]
    normal = distributions.Normal(outputs[:, 5:], np.exp(-0.5))
    log_prob = parts[0].log_prob(action["0"][:, 0] - 5) + parts[1].log_prob(action["0"][:, 1] + 1)
    log_prob += normal.log_prob((action["1"] - 6) / 4).sum(-1)
    entropy = parts[0].entropy() + parts[1].entropy() + normal.entropy().sum(-1)
    assert torch.allclose(joint.log_prob(action), log_prob, atol=1e-5)
    assert torch.allclose(joint.entropy(), entropy, atol=1e-5)


def test_masked_sampling_and_entropy():
    torch.manual_seed(0)
    logits = tensor([1.0, 100, 3]).log().expand(20_000, 3).requires_grad_()
    policy = stochastic_head(space(spaces.Discrete(3)))(logits, tensor([True, False, True]))
    assert (policy.sample().bincount() / 20_000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert policy.entropy()[0].item() == pytest.approx(0.5623, abs=1e-4)
    assert torch.autograd.grad(policy.entropy().sum(), logits)[0].isfinite().all()


def test_an_element_without_a_legal_choice_takes_its_first_and_learns_nothing():
    logits = torch.randn(100, 5, requires_grad=True)
    head = stochastic_head(space(spaces.MultiDiscrete([2, 3], start=[5, 0])))
    policy = head(logits, tensor([False, False, True, True, True]))
    assert policy.sample()[:, 0].tolist() == policy.mode()[:, 0].tolist() == [5] * 100
    (gradient,) = torch.autograd.grad((policy.log_prob(policy.sample()) + policy.entropy()).sum(), logits)
    assert gradient.ne(0).any(0).tolist() == [False, False, True, True, True]


def test_targets_move_parameters_by_tau_and_copy_buffers():
    source = nn.BatchNorm1d(1)
    hard, soft = Target(source), Target(source, tau=0.25)
    source.running_mean.fill_(5)
    source.bias.data.fill_(8)
    TargetUpdater(hard)()
    TargetUpdater(soft)()
    assert (hard.network.running_mean, hard.network.bias) == (5, 8)
    assert (soft.network.running_mean, soft.network.bias) == (5, 2)
    hard(torch.randn(4, 1))
    assert hard.network.running_mean == 5


def test_moments_equal_those_of_all_the_data():
    values, moments = torch.randn(50, 3, dtype=torch.float64) * 3 + 1e6, Moments((3,))
    for part in values.split([1, 0, 20, 29]):
        moments.observe(part)
        moments.commit(Ranks())
    assert torch.allclose(moments.mean, values.mean(0), rtol=1e-12)
    assert torch.allclose(moments.variance, values.var(0, correction=0))


def test_a_batched_ensemble_equals_its_members():
    members, x = [MLP(3, 2, [5]) for _ in range(3)], torch.randn(4, 3)
    ensemble = Ensemble(members)
    assert ensemble.stacked
    assert torch.allclose(ensemble(x), torch.stack([member(x) for member in members]), atol=1e-6)
    assert torch.allclose(ensemble.first(x), members[0](x), atol=1e-6)


def test_gru_equals_torchs():
    ours, theirs, x, state = GRU(3, 4), nn.GRUCell(3, 4), torch.randn(2, 3), torch.randn(2, 4)
    theirs.weight_ih, theirs.bias_ih = ours.inputs.weight, ours.inputs.bias
    theirs.weight_hh, theirs.bias_hh = ours.hidden.weight, ours.hidden.bias
    assert torch.allclose(ours(x, state)[0], theirs(x, state), atol=1e-6)


@pytest.mark.parametrize("encoder", [NatureCNN, ImpalaCNN])
@pytest.mark.parametrize("shape", [(4, 84, 84), (40, 64, 3), (7, 7, 3), (5, 9), (2, 8, 8, 3)])
def test_cnns_take_any_layout(encoder, shape):
    network = encoder(space(spaces.Box(0, 255, shape, np.uint8)), features=11)
    assert network(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, 11)


def test_channels_first_and_last_give_the_same_pixels():
    image = torch.randint(256, (2, 3, 8, 9), dtype=torch.uint8)
    first, last = (Pixels(space(spaces.Box(0, 255, s, np.uint8))) for s in ((3, 8, 9), (8, 9, 3)))
    assert torch.equal(first(image), last(image.permute(0, 2, 3, 1)))
    assert torch.allclose(first(image), image / 255)


def test_moving_one_agent_leaves_another_with_the_same_spec():
    one = built(SAC(), spaces.Box(0, 1), spaces.Box(2, 10))
    other, clone = SAC(), copy.deepcopy(one)
    internals(other).build_for(one.spec)
    one.to("meta", torch.float64)
    assert one.actor.head.scale.centre.is_meta
    for agent in (other, clone):
        assert agent.actor.head.scale.centre.dtype == torch.float32
        assert 2 <= agent.act(np.zeros(1)) <= 10


def test_a_large_camera_is_averaged_in_blocks():
    encoder = KeypointCNN(Space.of(spaces.Box(0, 255, (200, 215, 3), np.uint8), "observation"))
    images = torch.randint(256, (2, 200, 215, 3), dtype=torch.uint8)
    expected = torch.nn.functional.avg_pool2d(images.movedim(-1, 1) / 255, 3)
    torch.testing.assert_close(encoder.layers[:2](images), expected)
