"""Filming the agent as it learns."""

import pathlib

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.callbacks.attached import agent_of, data_of
from lightning_rl.errors import ConfigError, check_int, local_path
from lightning_rl.tools.paths import unused
from lightning_rl.tools.recording import film, writer_for
from lightning_rl.trainer.reporting import run_directory


def check_can_film(callback: Callback, trainer: Trainer) -> None:
    """Refuse a run that has no env to spare, or no local folder for films. Every rank must call this."""
    data, name = data_of(trainer), type(callback).__name__
    if data.factory is None or data.shares_env:
        raise ConfigError(f"{name} makes an env of its own, and this run can make none.")
    local_path(f"With {name}, the log folder", run_directory(trainer))


class VideoRecorder(Callback):
    """Films one episode after each validation, as `videos/FRAMES.mp4` in the log folder.

    Args:
        format: `mp4` or `gif`.
        max_steps: Where the episode is cut off.
    """

    def __init__(self, format: str = "mp4", max_steps: int = 1000) -> None:
        writer_for(f"video.{format}")
        self.format, self.max_steps = format, check_int("max_steps", max_steps)

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage != "predict":
            check_can_film(self, trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        agent, factory, folder = agent_of(trainer), data_of(trainer).factory, run_directory(trainer)
        if factory and trainer.is_global_zero and not trainer.sanity_checking:
            path = unused(pathlib.Path(folder, "videos", f"{agent.frames}.{self.format}"))
            film(agent, factory, path, range(1), self.max_steps, show_progress=False)
