"""Filming the agent as it learns."""

import pathlib
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.errors import ConfigError, check_int
from lightning_rl.module import RLModule
from lightning_rl.tools.recording import film, unused, writer_for
from lightning_rl.trainer.reporting import run_directory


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
        data: Any = trainer.datamodule  # type: ignore[attr-defined]
        if stage != "predict" and (data.factory is None or data.shares_env):
            raise ConfigError("VideoRecorder makes an env of its own, and this run can make none.")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        agent = cast(RLModule, module)
        folder = run_directory(trainer)
        if trainer.is_global_zero and not trainer.sanity_checking:
            path = unused(pathlib.Path(folder, "videos", f"{agent.frames}.{self.format}"))
            factory = trainer.datamodule.factory  # type: ignore[attr-defined]
            film(agent, factory, path, range(1), self.max_steps, show_progress=False)
