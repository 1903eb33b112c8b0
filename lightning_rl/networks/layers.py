"""Layers that torch lacks."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_rl.errors import ConfigError


def widened(x: Tensor) -> Tensor:
    """At least float32. Under autocast only products run in low precision, never a loss or a distribution."""
    return x if x.element_size() > 2 else x.float()


class BatchRenorm(nn.Module):
    """Batch norm whose training output is corrected towards the running statistics (Ioffe, 2017).

    Args:
        features: The size of `[rows, features]` inputs.
        warm_up: The batches for which it is plain batch norm, while those statistics settle.
    """

    running_mean: Tensor
    running_var: Tensor
    batches: Tensor

    def __init__(self, features: int, warm_up: int = 100_000) -> None:
        super().__init__()
        self.warm_up = warm_up
        self.weight = nn.Parameter(torch.ones(features))
        self.bias = nn.Parameter(torch.zeros(features))
        self.register_buffer("running_mean", torch.zeros(features))
        self.register_buffer("running_var", torch.ones(features))
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        x, running_std = x.to(self.weight.dtype), (self.running_var + 1e-3).sqrt()
        if not self.training:
            return torch.addcmul(self.bias, x - self.running_mean, self.weight / running_std)
        mean = x.mean(0)
        centred = x - mean
        variance = centred.square().mean(0)
        std = (variance + 1e-3).sqrt()
        with torch.no_grad():
            settled = self.batches >= self.warm_up
            r = torch.where(settled, (std / running_std).clamp(1 / 3, 3), 1)
            d = torch.where(settled, ((mean - self.running_mean) / running_std).clamp(-5, 5), 0)
            self.batches.add_(1)
            # The momentum is 0.01, but a plain average comes first, or the initial 0 and 1 would linger.
            rate = self.batches.to(x.dtype).reciprocal().clamp(min=0.01)
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(variance, rate)
        return torch.addcmul(self.bias + self.weight * d, centred, self.weight * r / std)


class NoisyLinear(nn.Linear):
    """A linear layer with learnt, factorised Gaussian noise (Fortunato et al., 2018).

    The noise is drawn anew at each call in learning and exploring, and is off otherwise.
    """

    explores = True

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        spread = 0.5 / math.sqrt(in_features)
        self.weight_spread = nn.Parameter(torch.full_like(self.weight, spread))
        self.bias_spread = nn.Parameter(torch.full_like(self.bias, spread))

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        noise = torch.randn_like(self.weight.new_empty(self.in_features + self.out_features))
        before, after = (noise.sign() * noise.abs().sqrt()).split([self.in_features, self.out_features])
        weight = torch.addcmul(self.weight, self.weight_spread, after[:, None] * before)
        return F.linear(input, weight, torch.addcmul(self.bias, self.bias_spread, after))


class UnitLinear(nn.Linear):
    """A linear layer in which each unit's weights have length 1 after every optimizer step.

    Before a normalisation, longer weights would change nothing but slow learning down (Lyle et al., 2024).
    """

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight)
        nn.init.zeros_(self.bias)
        self.constrain()

    @torch.no_grad()
    def constrain(self) -> None:
        """Scale the weights back."""
        self.weight.copy_(F.normalize(self.weight, dim=1))


class BlockLinear(nn.Module):
    """Equal parts of `[rows, features]`, each through a linear layer of its own, without a bias."""

    def __init__(self, in_features: int, out_features: int, blocks: int) -> None:
        super().__init__()
        weight = torch.empty(blocks, in_features // blocks, out_features // blocks)
        self.weight = nn.Parameter(weight.uniform_(-1, 1) / math.sqrt(in_features // blocks))

    def forward(self, x: Tensor) -> Tensor:
        parts = x.unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        return torch.bmm(parts, self.weight).transpose(0, 1).flatten(1)


class SimNorm(nn.Module):
    """Layer norm, then a softmax over each group of features, which keeps a latent state sparse and bounded.

    Args:
        features: The size of `[..., features]` inputs.
        group: The size of a group.
    """

    def __init__(self, features: int, group: int = 8) -> None:
        super().__init__()
        if features % group:
            raise ConfigError(f"latent must be a multiple of {group}, got {features}.")
        self.norm, self.group = nn.LayerNorm(features), group

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x).unflatten(-1, (-1, self.group)).softmax(-1).flatten(-2)
