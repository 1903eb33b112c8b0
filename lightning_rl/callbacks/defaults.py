"""The callbacks that the command uses, for any Trainer."""

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl.callbacks.best import BestCheckpoint
from lightning_rl.callbacks.progress import FramesProgressBar


def default_callbacks(dirpath: str | None = None) -> list[Callback]:
    """The command's callbacks: they save best.ckpt and last.ckpt, and show progress in frames.

    `trainer.checkpoint_callback.best_model_path` is then best.ckpt: the weights that did best in
    validation, within any cost limit, or the latest if nothing validates. last.ckpt is the whole run, to
    resume from. Files that another run left in the folder are moved to `earlier/`.

    Args:
        dirpath: The folder for both; by default `checkpoints` in the run's folder.
    """
    # In this order, so that last.ckpt holds the latest scores.
    return [BestCheckpoint(dirpath), last_saver(dirpath), FramesProgressBar()]


def last_saver(dirpath: str | None) -> ModelCheckpoint:
    """Saves last.ckpt after each epoch."""
    return ModelCheckpoint(dirpath, "last", save_on_train_epoch_end=True, enable_version_counter=False)
