"""Going from batch to batch without Lightning's loop, which costs as much as a small update."""

import operator
import time
from typing import Any

from lightning.pytorch import Callback, LightningDataModule, LightningModule, callbacks
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_rl.core.names import overrides
from lightning_rl.trainer import private_lightning

#: Lightning gets its turn this often, for progress bars and timed checkpoints.
SECONDS = 0.05
_BATCH_HOOKS = ("on_train_batch_start", "on_train_batch_end")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
#: The modules whose batch hooks do the same whether they see each batch or only some.
INDIFFERENT = {
    "lightning_rl.trainer.hooks",
    "lightning_rl.callbacks.progress",
    callbacks.RichProgressBar.__module__,
    callbacks.TQDMProgressBar.__module__,
    callbacks.ModelCheckpoint.__module__,
    callbacks.Timer.__module__,
}


def _watches(thing: object, base: type, hooks: tuple[str, ...]) -> bool:
    return any(
        overrides(thing, base, hook) and getattr(getattr(thing, hook), "__module__", "") not in INDIFFERENT
        for hook in hooks
    )


def is_watched(trainer: Any) -> bool:
    """Whether anything could tell that Lightning's loop had left out a batch."""
    interval = getattr(trainer, "val_check_interval", None)  # Lightning keeps a span of time elsewhere.
    return (
        type(trainer.strategy) is not SingleDeviceStrategy
        or type(trainer.precision_plugin) not in (Precision, MixedPrecision, DoublePrecision)
        or type(trainer.profiler) is not PassThroughProfiler
        or not (isinstance(interval, float) and interval == 1)
        or _watches(
            trainer.lightning_module, LightningModule, ("training_step", *_BATCH_HOOKS, *_TRANSFER_HOOKS)
        )
        or _watches(trainer.datamodule, LightningDataModule, _TRANSFER_HOOKS)
        or any(_watches(callback, Callback, _BATCH_HOOKS) for callback in trainer.callbacks)
        or any(map(private_lightning.saves_often, trainer.callbacks))
    )


class Unwatched:
    """Lets one `training_step` run further batches, with Lightning's counters kept as if it had run them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._callbacks: list[Callback] | None = None
        self._until = 0.0

    def begin(self) -> None:
        """Lightning has begun a batch."""
        now, known = self._trainer.callbacks, self._callbacks
        if known is None or len(now) != len(known) or not all(map(operator.is_, now, known)):
            self._callbacks, self._is_watched = list(now), is_watched(self._trainer)
        self._until = 0.0 if self._is_watched else time.monotonic() + SECONDS

    def go_on(self) -> bool:
        """Count this batch as done and the next as begun, unless it is Lightning's turn."""
        return time.monotonic() < self._until and private_lightning.pass_to_next_batch(self._trainer)
