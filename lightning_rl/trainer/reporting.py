"""Handing metrics to Lightning's loggers, callbacks and progress bar, with frames as x."""

import os
import time
import weakref
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

#: The data module whose settings each logger was given.
_described: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


def run_directory(trainer: Trainer) -> str:
    """The folder for a run's files. Every rank must ask, since it is broadcast.

    For a logger without a folder, it is the one in which Lightning puts `checkpoints`.
    """
    if (folder := trainer.log_dir) is None and (logger := trainer.logger):
        version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
        folder = trainer.strategy.broadcast(os.path.join(trainer.default_root_dir, str(logger.name), version))
    return str(folder)


def log_settings(agent: LightningModule, data: LightningDataModule, settings: dict[str, Any]) -> None:
    """Make the data's `settings` hyper-parameters, which Lightning gives to loggers with the agent's."""
    trainer = agent.trainer
    # Some loggers refuse a second value, so a test on other data does not replace the settings of the fit.
    is_new = trainer.state.fn == "fit" or all(
        _described.get(lg, id(data)) == id(data) for lg in trainer.loggers
    )
    settings = {"agent": type(agent).__name__} | settings
    named = {f"data.{name}" if name in agent.hparams_initial else name: v for name, v in settings.items()}
    data.save_hyperparameters(_with_simple_keys(named), logger=is_new)
    _described.update(dict.fromkeys(trainer.loggers if is_new else (), id(data)))


def _with_simple_keys(value: Any) -> Any:
    """Lightning writes hyper-parameters through OmegaConf, if installed, which takes few kinds of key."""
    if isinstance(value, dict):
        return {k if isinstance(k, (str, int)) else str(k): _with_simple_keys(v) for k, v in value.items()}
    return list(map(_with_simple_keys, value)) if isinstance(value, list) else value


class Reporter:
    """Writes a row of metrics in one go, since `LightningModule.log` costs about 0.5 ms a key.

    Attributes:
        frames: The frame count of the last row.
    """

    def __init__(self, trainer: Trainer, frames: int, updates: int, elapsed: float) -> None:
        self._trainer, self.frames, self._updates = trainer, frames, updates
        self._time = time.perf_counter()
        self._origin = self._time - elapsed

    @property
    def elapsed(self) -> float:
        """The seconds that the run has taken, before any resume too."""
        return time.perf_counter() - self._origin

    def report(self, metrics: dict[str, float], seconds: dict[str, float], frames: int, updates: int) -> None:
        """Log `metrics`, the rates since the last row, and where its `seconds` have gone."""
        trainer, now = self._trainer, time.perf_counter()
        span, new_frames = now - self._time, frames - self.frames
        metrics = metrics | {f"time/{name}": spent / span for name, spent in seconds.items()}
        metrics["time/fps"], metrics["time/elapsed"] = new_frames / span, self.elapsed
        metrics["train/updates_per_frame"] = (updates - self._updates) * trainer.world_size / new_frames
        self._time, self.frames, self._updates = now, frames, updates
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=frames)
            logger.save()
        tensors = dict(zip(metrics, torch.tensor([*metrics.values()]).unbind(), strict=True))
        trainer.callback_metrics.update(tensors)
        trainer.logged_metrics.update(tensors)
        bar = trainer.progress_bar_metrics
        bar.update(frames=frames, fps=metrics["time/fps"])
        if "train/return" in metrics:
            bar["return"] = metrics["train/return"]
