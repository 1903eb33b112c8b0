"""TorchRL's losses through the wrapper, and our maths against TorchRL's and sb3-contrib's."""

import pytest
import torch
from sb3_contrib.common.utils import quantile_huber_loss
from tensordict.nn import TensorDictModule
from torchrl.envs.transforms import RewardScaling
from torchrl.objectives import IQLLoss
from torchrl.objectives.value import functional

from examples.torchrl_losses import TorchRLPPO, TorchRLSAC
from lightning_rl import DQN, RLError, gae
from lightning_rl.losses.distributional import quantile_huber
from lightning_rl.losses.offline import expectile_error
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, check_resume, fit, rows, score

CASES = [(TorchRLSAC, True, REPLAY), (TorchRLPPO, False, ROLLOUT)]


@pytest.mark.parametrize(("cls", "continuous", "sizes"), CASES)
def test_learns_resumes_and_reloads(cls, continuous, sizes):
    stop = 3 if cls.on_policy else 20
    whole, _ = check_resume(lambda: cls(lr=1e-2), lambda: toys.Match(continuous), 160, stop, **sizes)
    whole.save_checkpoint("a.ckpt")
    assert cls.load_from_checkpoint("a.ckpt").act([1]) == whole.lightning_module.act([1])
    assert score(cls(lr=5e-3), lambda: toys.Match(continuous), 500, **sizes | {"batch_size": 32}) > 0.7


@pytest.mark.filterwarnings("error")
def test_arguments_for_our_networks_warn_by_name():
    class Sized(TorchRLSAC):
        def __init__(self, hidden=(8,), **kwargs):
            super().__init__(**kwargs)

    Sized(hidden=[4], lr=1e-2)
    with pytest.warns(UserWarning, match="not given activation"):
        Sized(activation="ReLU")  # The default counts as set too.
    TorchRLSAC(share_encoder=True, actor_keys=["a"])
    with pytest.warns(UserWarning, match="TorchRLSAC builds .* not given hidden, actor_keys"):
        TorchRLSAC(hidden=[4], actor_keys=["a"])


def test_their_modules_as_postproc_steps():
    key = ("next", "reward")
    steps = [TensorDictModule(lambda reward: reward + 1, [key], [key]), RewardScaling(0, 3, in_keys=[key])]
    data, _ = fit(DQN(**SMALL), toys.Counter, 44, postproc=steps, **REPLAY)
    assert rows(data)[key].unique().tolist() == [6]


def test_quantile_loss_equals_sb3_contribs():
    quantiles, samples = torch.randn(2, 9, 5), 2 * torch.randn(9, 7)
    theirs = quantile_huber_loss(quantiles.transpose(0, 1), samples[:, None], sum_over_quantiles=False)
    assert torch.allclose(quantile_huber(quantiles, samples).mean(), theirs)


def test_expectiles_gae_and_lambda_returns_equal_torchrls():
    error = torch.randn(20)
    assert torch.allclose(expectile_error(error, 0.7), IQLLoss.loss_value_diff(error, 0.7))
    reward, values = torch.randn(3, 20, 1), torch.randn(3, 21, 1)
    done = torch.rand(3, 20, 1) < 0.2
    terminated, value, following = (done & (torch.rand(3, 20, 1) < 0.5), values[:, :-1], values[:, 1:])
    ours = gae(reward, value, following, terminated, done, 0.9, 0.6)
    theirs, _ = functional.generalized_advantage_estimate(
        0.9, 0.6, value, following, reward, done, terminated
    )
    assert torch.allclose(ours, theirs, atol=1e-5)
    returns = functional.td_lambda_return_estimate(0.9, 0.6, following, reward, done, terminated)
    assert torch.allclose(value + ours, returns, atol=1e-5)


def test_what_needs_weights_to_stay_in_their_networks_is_refused():
    with pytest.raises(RLError, match="activation_checkpointing does not apply to TorchRLSAC"):
        TorchRLSAC(activation_checkpointing=True)
    with pytest.raises(RLError, match="Sharding does not apply to TorchRLSAC"):
        TorchRLSAC().configure_sharding()
