"""`bf16-true`: frozen weights are held in bfloat16, and all else is as under `bf16-mixed`."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.plugins import HalfPrecision, MixedPrecision
from torch import nn

from lightning_rl.errors import ConfigError
from lightning_rl.networks.bfloat16 import narrow_frozen


class FrozenBFloat16(MixedPrecision):
    """Takes the place of Lightning's plugin, which would also round rewards and trained weights."""

    def __init__(self, device: str) -> None:
        super().__init__("bf16-mixed", device)
        self.precision: Any = "bf16-true"

    def autocast_context_manager(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, cache_enabled=False)

    def convert_module(self, module: nn.Module) -> nn.Module:
        if not narrow_frozen(module):
            raise ConfigError(
                "trainer.precision: bf16-true would round rewards and lose small updates, so it applies only "
                "to frozen layers, and this agent has none. Use bf16-mixed."
            )
        return module


def adapt_precision(trainer: Trainer) -> None:
    """Give a Trainer with `bf16-true` our plugin, before any network is built."""
    if trainer.precision != "bf16-true":
        return
    if any(isinstance(callback, BaseFinetuning) for callback in trainer.callbacks):  # type: ignore[attr-defined]
        raise ConfigError(
            "trainer.precision: bf16-true rounds frozen weights, which BaseFinetuning is to train later. Use "
            "bf16-mixed."
        )
    if (kind := type(trainer.precision_plugin)) not in (HalfPrecision, FrozenBFloat16):
        raise ConfigError(
            f'trainer.plugins: {kind.__name__} would round rewards. Give precision="bf16-true" in its place.'
        )
    trainer.strategy.precision_plugin = FrozenBFloat16(trainer.strategy.root_device.type)
