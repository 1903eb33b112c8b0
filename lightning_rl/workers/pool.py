"""The workers that divide a rank's envs, and the replacing of lost ones."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from lightning_rl.core.seeds import derive
from lightning_rl.envs.calls import CallLog
from lightning_rl.workers.shared import SharedArrays
from lightning_rl.workers.worker import Supervision, Worker, WorkerLost

#: The key in shared memory of the seconds that each worker has waited.
WAITED = "waited"


class WorkerPool:
    """Runs `host(index, part, arrays)` in each of `size` processes.

    Attributes:
        parts: Each worker's envs.
        seeds: Each env's seed, from which that of its replacement is derived.
        restarts: How many more lost workers may be replaced.
    """

    def __init__(
        self,
        host: Callable[..., Any],
        size: int,
        num_envs: int,
        shared: SharedArrays,
        supervision: Supervision,
    ) -> None:
        self._host, self._shared, self._supervision = host, shared, supervision
        self.restarts = supervision.restarts
        edges = [num_envs * index // size for index in range(size + 1)]
        self.parts = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.seeds: list[int] = []
        self.workers = [self._spawn(index) for index in range(size)]

    def _spawn(self, index: int) -> Worker:
        part = self.parts[index]
        name = f"Worker {index} (envs {part.start} to {part.stop - 1})"
        host = functools.partial(self._host, index, part)
        return Worker(name, host, self._shared, self._supervision, part.start)

    def ask_all(self, method: str, *arguments: Any) -> list[Any]:
        """Each worker's answer to one request. None may have an open one."""
        for worker in self.workers:
            worker.call(method, *arguments)
        return [worker.result() for worker in self.workers]

    def replace(self, index: int, loss: WorkerLost, calls: CallLog) -> tuple[Worker, slice]:
        """Start another worker and renew its envs' seeds, or raise if no restart is left."""
        if not self.restarts:
            raise loss
        if calls.made and not self._supervision.repeats_calls:
            raise WorkerLost(
                f"{loss} It is not replaced: its envs would lack the calls of call_envs, which "
                "env_replay_limit=0 forbids repeating."
            )
        self.restarts -= 1
        warnings.warn(f"{loss} It is replaced, and its episodes are truncated.", stacklevel=1)
        self.workers[index].hang_up()
        self.workers[index], part = self._spawn(index), self.parts[index]
        self.seeds[part] = [derive(seed, "restart") for seed in self.seeds[part]]
        return self.workers[index], part

    def close(self) -> None:
        """Stop the workers side by side."""
        for worker in self.workers:
            worker.hang_up()
        while self.workers:
            self.workers.pop().join()
