"""A Trainer's agent and data module, with their types."""

from typing import cast

from lightning.pytorch import Trainer

from lightning_rl.datamodule import RLDataModule
from lightning_rl.module import RLModule


def agent_of(trainer: Trainer) -> RLModule:
    """The agent that it runs."""
    return cast(RLModule, trainer.lightning_module)


def data_of(trainer: Trainer) -> RLDataModule:
    """The data module that it was given."""
    return trainer.datamodule  # type: ignore[attr-defined]
