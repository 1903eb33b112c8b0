"""A Trainer's agent and data module, with their types."""

from typing import cast

from lightning.pytorch import Trainer

from lightning_rl.module import RLModule
from lightning_rl.trainer.data import DataInternals, data_internals


def agent_of(trainer: Trainer) -> RLModule:
    """The agent that it runs."""
    return cast(RLModule, trainer.lightning_module)


def data_of(trainer: Trainer) -> DataInternals:
    """What is behind the data module that it was given."""
    return data_internals(trainer.datamodule)  # type: ignore[attr-defined]
