"""Adjusting the settings of a Trainer that assume supervised learning."""

import contextlib
import math
import os
import warnings
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_rl.checkpoint import io
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.networks.modes import is_kept_in_eval
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.trainer import earlier, private_lightning

_NEED_NETWORKS = (callbacks.BaseFinetuning, callbacks.StochasticWeightAveraging, callbacks.WeightAveraging)
_LOG_FILES = ("metrics.csv", "hparams.yaml", "config.yaml", "session.json")


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint whole or not at all, and loads it without running any code."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        io.write(checkpoint, path, **storage_options or {})

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        return io.read(path)


def equip(trainer: Trainer) -> None:
    """Give a Trainer atomic checkpoints and a CSV file beside TensorBoard's, and keep earlier logs."""
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    first = trainer.logger
    if isinstance(first, TensorBoardLogger) and len(trainer.loggers) == 1:
        trainer.loggers = [first, CSVLogger(first.save_dir, first.name, first.version)]
    for logger in trainer.loggers if trainer.local_rank == trainer.node_rank == 0 else ():
        if isinstance(logger, CSVLogger) and not private_lightning.has_begun(logger):
            # In a folder with a fixed version, Lightning would delete them.
            if earlier.exists(os.path.join(logger.log_dir, _LOG_FILES[0])):
                earlier.set_aside(os.path.join(logger.log_dir, name) for name in _LOG_FILES)
            with warnings.catch_warnings():  # That the folder is not empty.
                warnings.simplefilter("ignore")
                _ = logger.experiment


def adapt(trainer: Any, undo: contextlib.ExitStack, *, validate: bool) -> None:
    """Let frames, not batches, decide when a fit logs. `undo` reverts that."""
    undo.callback(setattr, trainer, "log_every_n_steps", trainer.log_every_n_steps)
    trainer.log_every_n_steps = 0
    if not validate:
        undo.callback(setattr, trainer, "limit_val_batches", trainer.limit_val_batches)
        trainer.limit_val_batches = 0
    undo.enter_context(warnings.catch_warnings())
    # A checkpoint after the cycle's updates is exactly what we want.
    warnings.filterwarnings("ignore", "Using ModelCheckpoint with manual optimization")
    # Ours builds whole networks, and shards nothing.
    warnings.filterwarnings("ignore", "You're using the WeightAveraging callback with a model that overrides")


def expect_eval_mode(agent: LightningModule, undo: contextlib.ExitStack) -> None:
    """Silence Lightning's warning of modules in eval mode, unless the user has put one there."""
    if all(module.training or is_kept_in_eval(module) for module in agent.modules()):
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Found .* in eval mode")


def needs_networks(trainer: Any) -> bool:
    """Whether one of Lightning's own callbacks reads the networks before `configure_model` would run."""
    return any(isinstance(callback, _NEED_NETWORKS) for callback in trainer.callbacks)


def save_averages(agent: LightningModule, checkpoint: Checkpoint) -> None:
    """Where weights are averaged, save what validation scored, with the live agent's counts."""
    trainer: Any = agent.trainer
    for averaging in (c for c in trainer.callbacks if isinstance(c, callbacks.WeightAveraging)):
        if "optimizer_states" not in checkpoint and trainer.state.fn == "fit":
            averaging.on_save_checkpoint(trainer, agent, checkpoint)  # Lightning asks only for a full save.
            del checkpoint["averaging_state"]
        if (live := checkpoint.get("current_model_state")) is not None:
            checkpoint["state_dict"] |= {k: v for k, v in live.items() if k.endswith("_extra_state")}
        if "optimizer_states" not in checkpoint:
            checkpoint.pop("current_model_state", None)


class Epochs:
    """Where frames end a run, keeps `max_epochs` at the number of epochs that they will take.

    Progress bars and schedulers read it. It is an estimate, since filler steps make some epochs short.
    """

    def __init__(self, trainer: Any, settings: DataConfig, undo: contextlib.ExitStack) -> None:
        self._trainer, self._settings = trainer, settings
        self._is_ours = trainer.max_epochs == -1
        if self._is_ours:
            undo.callback(setattr, trainer.fit_loop, "max_epochs", -1)
        self.estimate(0, 0)

    def estimate(self, epochs: int, frames: int) -> None:
        """`epochs` are over, and have taken `frames`."""
        if self._is_ours:
            settings, ranks = self._settings, self._trainer.world_size
            steps = min(settings.steps_per_epoch(ranks), self._trainer.num_training_batches)
            left = max(settings.total_frames - frames, 0) / (max(steps, 1) * settings.frames_per_step(ranks))
            self._trainer.fit_loop.max_epochs = epochs + math.ceil(left)

    def release_averaging(self) -> None:
        """Let `StochasticWeightAveraging` hand over its average in whichever epoch the frames run out."""
        for callback in self._trainer.callbacks:
            if self._is_ours and isinstance(callback, callbacks.StochasticWeightAveraging):
                private_lightning.unbind_from_epochs(callback)

    def most_steps(self) -> int | None:
        """How many batches the user's own `max_steps` and `max_epochs` allow, if they are set."""
        trainer = self._trainer
        steps = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if not self._is_ours:
            steps.append(trainer.max_epochs * self._settings.steps_per_epoch(trainer.world_size))
        return min(steps, default=None)
