"""Putting off signals until a cycle has ended on every rank."""

import os
import signal
import threading
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info

from lightning_rl.trainer.sessions import Session


class Stopped(SystemExit):
    """A signal has ended the run, after it was saved at `path`."""

    def __init__(self, number: int, path: str = "") -> None:
        super().__init__(number)
        self.path = path


class Signals:
    """Replaces Lightning's handlers, which would save or communicate in the middle of an update.

    Lightning puts the original handlers back when the fit ends.

    Attributes:
        received: The number of the signal that has come, or 0.
    """

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._trainer, self._session = trainer, session
        self.received = 0
        self._requeue: dict[int, Any] = {}
        if threading.current_thread() is not threading.main_thread():
            return
        cluster = getattr(trainer.strategy, "cluster_environment", None)
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and cluster.requeue_signal:
            number = cluster.requeue_signal
            self._requeue[number] = signal.signal(number, self._note)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def act(self, number: int, frames: int) -> None:
        """Save and exit, or let SLURM requeue. Every rank calls this with the same signal."""
        trainer, self.received = self._trainer, 0
        if number in self._requeue:
            self._requeue[number](number, None)
            return
        folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
        folder = next(filter(None, folders), trainer.default_root_dir)
        path = os.path.join(folder, "last.ckpt")
        if trainer.is_global_zero:
            self._session.make_room(path, frames)
        trainer.save_checkpoint(path, weights_only=False)
        rank_zero_info(f"\nStopped by {signal.Signals(number).name}. To resume, use ckpt_path {path}")
        raise Stopped(128 + number, path)
