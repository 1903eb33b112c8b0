"""The callbacks that write a command-line run's config and checkpoints."""

import datetime
import os
from typing import Any

import fsspec
import jsonargparse
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback

from lightning_rl.callbacks.attached import agent_of, data_of
from lightning_rl.callbacks.best import BestCheckpoint
from lightning_rl.callbacks.defaults import last_saver
from lightning_rl.checkpoint.format import SECTION
from lightning_rl.cli.options import INHERITED
from lightning_rl.cli.schedule import Pause, checked
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.errors import check_range
from lightning_rl.tools.paths import unused
from lightning_rl.trainer.reporting import run_directory


def savers(
    callbacks: list[Callback], folder: str | None, minutes: float | None, *, validates: bool
) -> list[ModelCheckpoint]:
    """What saves best.ckpt and last.ckpt, unless one of the user's `callbacks` saves, and on a timer."""
    made: list[ModelCheckpoint] = []
    if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
        made += [BestCheckpoint(folder), last_saver(folder)] if validates else [last_saver(folder)]
    if minutes is not None:
        interval = datetime.timedelta(minutes=check_range("save_every_minutes", minutes, 1e-6))
        made.append(
            ModelCheckpoint(folder, "last", train_time_interval=interval, enable_version_counter=False)
        )
    return made


def run_folder(ckpt_path: str) -> str | None:
    """The folder of the run whose latest checkpoint this is."""
    folder, file = os.path.split(ckpt_path if "://" in ckpt_path else os.path.realpath(ckpt_path))
    run, inner = os.path.split(folder)
    return run if (inner, file) == ("checkpoints", "last.ckpt") else None


class SaveConfig(SaveConfigCallback):
    """Saves the config with the values that the agent has filled in, and notes what a resume needs."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        arguments = self.config.data.get("init_args", self.config.data)
        resolved = {k: v for k, v in data_of(trainer).resolved_arguments().items() if k in arguments}
        arguments.update(jsonargparse.Namespace(**resolved))
        # Lightning's own saving needs a logger that has a folder.
        self._folder, self.save_to_log_dir = run_directory(trainer), False
        super().setup(trainer, pl_module, stage)

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        fs, folder = fsspec.url_to_fs(self._folder)
        fs.makedirs(folder, exist_ok=True)
        # Without a logger this is the current folder, where the user's own config may have that name.
        path = os.path.join(self._folder, self.config_filename)
        path = path if self.overwrite else unused(path)
        self.parser.save(self.config, path, skip_unset=False, overwrite=True, multifile=self.multifile)

    def on_save_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: Checkpoint) -> None:
        command = {name: self.config.trainer[name] for name in INHERITED}
        command["save_every_minutes"] = self.config.save_every_minutes
        for pause in (each for each in trainer.callbacks if isinstance(each, Pause)):  # type: ignore[attr-defined]
            if pause.frames in checked(self.config.schedule):
                command["has_changes_left"] = True  # Even the pause's own checkpoint has the old values.
                if pause.frames <= agent_of(trainer).frames and not (pause.path or trainer.is_last_batch):
                    command["waiting_change"] = pause.frames
        checkpoint[SECTION] = {"command": command}

    def on_load_checkpoint(self, trainer: Trainer, _: LightningModule, checkpoint: Checkpoint) -> None:
        # A `ModelCheckpoint` forgets its best score if the run's folder was moved, and in a new run
        # would delete files of the old one.
        for saver in trainer.checkpoint_callbacks:
            state = (checkpoint.get("callbacks") or {}).get(saver.state_key)
            folder = getattr(saver, "dirpath", None)
            if state and folder and state["dirpath"] != folder:
                del checkpoint["callbacks"][saver.state_key]
                if run_folder(str(trainer.ckpt_path)) == os.path.dirname(folder):
                    checkpoint["callbacks"][saver.state_key] = _moved(state, state["dirpath"], folder)


def _moved(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_moved(key, old, new): _moved(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value
