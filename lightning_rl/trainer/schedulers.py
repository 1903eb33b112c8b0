"""Stepping learning-rate schedulers, which Lightning leaves to whoever optimizes manually."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import LRSchedulerConfig

from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError, suggestion


class Schedulers:
    """Steps the Trainer's schedulers after updates or whole epochs, unless the user's code steps them.

    Epochs are counted here, since a resume may skip or repeat Lightning's end of one.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._batches, self._epochs, self._epoch_is_due = 0, 0, False
        self._monitored: dict[str, float] = {}
        self._manual: list[int] = []
        self._positions = {c.scheduler: _position(c) for c in trainer.lr_scheduler_configs}
        self._stepped: set[Any] = set()

    def after_update(self, updates: int) -> None:
        """Step those with the interval `step`."""
        self._step("step", updates)

    def after_batches(self, count: int) -> None:
        """Count Lightning's batches. A cycle of whole episodes may stand for several."""
        self._batches += count
        if self._batches >= self._trainer.num_training_batches:
            self._batches, self._epochs, self._epoch_is_due = 0, self._epochs + 1, True

    def after_epoch(self, updates: int) -> None:
        """Step those with the interval `epoch`, if a whole one has passed since they last did."""
        if self._epoch_is_due:
            self._epoch_is_due = False
            if updates:  # During warm-up there are no losses to monitor.
                self._check_monitors()
            self._step("epoch", self._epochs)

    def _step(self, interval: str, count: int) -> None:
        for index, config in enumerate(self._trainer.lr_scheduler_configs):
            if config.interval != interval or count % config.frequency or self._is_manual(index, config):
                continue
            metric = self._metric(config)
            if metric is not None or not config.reduce_on_plateau:
                self._trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)
                self._positions[config.scheduler] = _position(config)
                self._stepped.add(config.scheduler)

    def _is_manual(self, index: int, config: LRSchedulerConfig) -> bool:
        scheduler, position = config.scheduler, _position(config)
        if index not in self._manual and self._positions.get(scheduler, position) != position:
            self._manual.append(index)
            if scheduler in self._stepped:
                raise ConfigError(
                    f"Your code steps {type(scheduler).__name__}, which the fit has stepped too. "
                    "Remove your call, or override lr_scheduler_step."
                )
        return index in self._manual

    def _metric(self, config: LRSchedulerConfig) -> float | None:
        if not (config.reduce_on_plateau and config.monitor):
            return None
        value = self._trainer.callback_metrics.get(config.monitor)
        return self._monitored.get(config.monitor) if value is None else float(value)

    def _check_monitors(self) -> None:
        for index, config in enumerate(self._trainer.lr_scheduler_configs):
            is_due = config.interval == "step" or self._epochs % config.frequency == 0
            if config.reduce_on_plateau and is_due and self._metric(config) is None:
                logged = self._trainer.callback_metrics
                message = f"The scheduler's monitor {config.monitor} has not been logged."
                message += suggestion(str(config.monitor), logged)
                if config.strict and not self._is_manual(index, config):
                    raise ConfigError(f"{message} Set its strict to false if it comes later.")
                rank_zero_warn(message)

    def state_dict(self) -> StateDict:
        """The counters, and the monitored values, which Lightning does not restore."""
        configs = self._trainer.lr_scheduler_configs
        return {
            "counts": (self._batches, self._epochs, self._epoch_is_due),
            "monitored": {c.monitor: value for c in configs if (value := self._metric(c)) is not None},
            "manual": [index for index, config in enumerate(configs) if self._is_manual(index, config)],
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`."""
        self._batches, self._epochs, self._epoch_is_due = state["counts"]
        self._monitored, self._manual = state["monitored"], list(state["manual"])


def _position(config: LRSchedulerConfig) -> int | None:
    return getattr(config.scheduler, "last_epoch", None)
