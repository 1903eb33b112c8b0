"""`fit --schedule`: options that change during a run, which stops and resumes for each change."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.callbacks.attached import agent_of, data_of
from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, check_int

#: For each frame, the options that change there.
Changes: TypeAlias = dict[int, dict[str, Any]]


def checked(given: Any) -> Changes:
    """A schedule as the user wrote it, in the order of its frames."""
    given = {} if given is None else given
    if not (isinstance(given, dict) and all(isinstance(values, dict) for values in given.values())):
        raise ConfigError("schedule must give options for each frame, as in {50000: {model.lr: 1e-4}}.")
    for name in (name for values in given.values() for name in values):
        if not re.match(r"(model|data)\.", str(name)):
            raise ConfigError(f"schedule: {name} must be an option under model. or data., such as model.lr.")
    frames = {key: check_int("schedule: a frame", configs.parse_option(str(key))) for key in given}
    return {frames[key]: given[key] for key in sorted(given, key=frames.__getitem__)}


def flags(values: Mapping[str, Any]) -> list[str]:
    """Options and their values as the words of a command."""
    return [f"--{name}={configs.dump(value, line=True)}" for name, value in values.items()]


class Pause(Callback):
    """Stops a run that has further to go, after the first epoch that ends at or beyond `frames`.

    Attributes:
        path: The last.ckpt to go on from, once it has stopped the run.
    """

    def __init__(self, frames: int) -> None:
        self.frames, self.path = frames, ""

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        total = data_of(trainer).settings.total_frames
        if self.frames >= total:
            raise ConfigError(f"schedule: frame {self.frames:,} is not below total_frames, {total:,}.")
        if trainer.world_size > 1:
            raise ConfigError("A schedule works on one device only. Set trainer.devices to 1.")
        if not (_last_of(trainer) or trainer.fast_dev_run):  # type: ignore[attr-defined]
            raise ConfigError(
                "A schedule or a population goes on from last.ckpt. Leave enable_checkpointing on, and give "
                "no ModelCheckpoint of your own."
            )

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if agent_of(trainer).frames >= self.frames and not trainer.should_stop:
            self.path, trainer.should_stop = _last_of(trainer), True


def _last_of(trainer: Trainer) -> str:
    """The last.ckpt that is saved after each epoch, if there is one."""
    savers: list[Any] = trainer.checkpoint_callbacks
    after_epochs = (saver for saver in savers if getattr(saver, "every_n_epochs", 0) == 1)
    return next((saver.format_checkpoint_name({}) for saver in after_epochs if saver.filename == "last"), "")
