"""A progress bar that counts frames."""

import math
import sys
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lightning_rl.callbacks.attached import agent_of, data_of

#: Where the output is no terminal, progress is a line this many seconds apart.
LINE_SECONDS = 30.0


class _Lines(tqdm):
    """A bar for log files and pipes, which cannot redraw a line."""

    _shown = (-math.inf, -1.0)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        when, frames = self._shown
        # A bar disables itself as it closes, and then shows its last state.
        if self.disable or (time.monotonic() - when >= LINE_SECONDS and self.n != frames):
            self._shown = (time.monotonic(), self.n)
            print(self, end="" if self.disable else "\n", file=sys.stderr, flush=True)


def _show(bar: tqdm, trainer: Trainer) -> None:
    metrics = trainer.progress_bar_metrics.items()
    shown = (f"{name}={value:.1f}" for name, value in metrics if name not in ("frames", "fps"))
    bar.set_postfix_str(", ".join(shown), refresh=False)


class FramesProgressBar(ProgressBar):
    """One bar for the whole run, with frames, frames a second and the latest returns.

    Where the output is neither a terminal nor a notebook, it is a line every half minute.
    """

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is None:
            redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
            start = "{l_bar}{bar}|" if redraws else "{percentage:3.0f}%"
            self._bar = (tqdm if redraws else _Lines)(
                total=data_of(trainer).settings.total_frames,
                initial=agent_of(trainer).frames,
                unit=" frames",
                mininterval=0.25,
                smoothing=0.1,
                dynamic_ncols=redraws,
                bar_format=start + " {n:,}/{total:,} frames [{remaining}, {rate_noinv_fmt}{postfix}]",
                disable=not self._enabled,
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        assert self._bar is not None and self._bar.total is not None
        if trainer.log_every_n_steps:  # type: ignore[attr-defined]  # Only then are there new metrics.
            _show(self._bar, trainer)
        self._bar.update(min(agent_of(trainer).frames, self._bar.total) - self._bar.n)

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        if self._bar is not None:
            _show(self._bar, trainer)
            self._bar.close()
            self._bar = None

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_train_end(trainer)

    def print(self, *args: Any, sep: str = " ", **kwargs: Any) -> None:
        tqdm.write(sep.join(map(str, args)), **kwargs)
