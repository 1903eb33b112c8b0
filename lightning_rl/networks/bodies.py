"""Bodies map feature vectors to outputs. Each is built as `Body(in_features, out_features)`."""

import functools
import itertools
import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_rl.core import names
from lightning_rl.core.private_torch import run_layers
from lightning_rl.errors import ConfigError, check_int
from lightning_rl.networks.layers import BatchRenorm, NoisyLinear, UnitLinear


class MLP(nn.Sequential):
    """A multi-layer perceptron.

    Args:
        in_features: The size of the input.
        out_features: The size of the output, which has no activation.
        hidden: The width of each hidden layer.
        activation: The activation's class, or its name in `torch.nn`.
        dropout: The chance of dropping a hidden unit, before any layer norm.
        layer_norm: Normalise each hidden layer before its activation.
        batch_renorm: Renormalise the input of every linear layer over the batch.
        noisy: Explore through learnt noise in the weights.
        batch_norm: Normalise the input over the batch, and each hidden layer before its activation.
        weight_norm: Scale each unit's weights to length 1 after every optimizer step.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (256, 256),
        activation: names.Component = "ReLU",
        dropout: float = 0.0,
        layer_norm: bool = False,
        batch_renorm: bool = False,
        noisy: bool = False,
        batch_norm: bool = False,
        weight_norm: bool = False,
    ) -> None:
        if noisy and weight_norm:
            raise ConfigError("MLP: noisy and weight_norm cannot be combined.")
        linear = NoisyLinear if noisy else UnitLinear if weight_norm else nn.Linear
        plain_norm = functools.partial(BatchRenorm, warm_up=sys.maxsize)  # It never starts to correct.
        make_activation = names.resolve_component("activation", activation, nn.Module)
        widths = [in_features, *(check_int("hidden", width) for width in hidden), out_features]
        layers: list[nn.Module] = [plain_norm(in_features)] if batch_norm else []
        for depth, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            layers += [BatchRenorm(inputs)] if batch_renorm else []
            layers.append(linear(inputs, outputs))
            if depth < len(hidden):
                layers += [nn.Dropout(dropout)] if dropout else []
                layers += [nn.LayerNorm(outputs)] if layer_norm else []
                layers += [plain_norm(outputs)] if batch_norm else []
                layers.append(make_activation())
        super().__init__(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return run_layers(self, x)


class SimBa(nn.Module):
    """Residual feed-forward blocks, each behind a layer norm (Lee et al., 2025).

    Args:
        in_features: The size of the input.
        out_features: The size of the output.
        width: The width of the residual stream. Within a block it is four times that.
        blocks: The number of blocks.
    """

    def __init__(self, in_features: int, out_features: int, width: int = 128, blocks: int = 1) -> None:
        super().__init__()
        self.embed = nn.Linear(in_features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), MLP(width, width, [4 * width])) for _ in range(blocks)
        )
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, out_features))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.out(x)


def initialize_orthogonally(body: nn.Module, last_gain: float) -> None:
    """Give an `MLP` orthogonal weights and zero biases. Other bodies keep their own."""
    if isinstance(body, MLP):
        layers = [layer for layer in body if isinstance(layer, nn.Linear)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)


class StackedLinear(nn.Module):
    """Several `nn.Linear` layers as one batched product over `[copies, rows, features]`.

    `[rows, features]` pass the first of them alone.
    """

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.stack([m.get_parameter("weight").T for m in layers]))
        self.bias = nn.Parameter(torch.stack([m.get_parameter("bias")[None] for m in layers]))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return torch.addmm(self.bias[0], x, self.weight[0])
        return torch.baddbmm(self.bias, x, self.weight)


class Ensemble(nn.Module):
    """Independent bodies on the same input: `[rows, features]` to `[copies, rows, outputs]`.

    Plain MLPs run as one batched product a layer. Other bodies run one after the other.
    """

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.copies = len(members)
        self.stacked = type(members[0]) is MLP and all(
            type(layer) is nn.Linear or not layer.state_dict() for layer in members[0].children()
        )
        if self.stacked:
            columns = zip(*(member.children() for member in members), strict=True)
            members = [StackedLinear(c) if type(c[0]) is nn.Linear else c[0] for c in columns]
        self.layers = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        if not self.stacked:
            return torch.stack([member(x) for member in self.layers])
        return run_layers(self.layers, x.expand(self.copies, -1, -1))

    def first(self, x: Tensor) -> Tensor:
        """The first member's `[rows, outputs]`."""
        return run_layers(self.layers, x) if self.stacked else self.layers[0](x)
