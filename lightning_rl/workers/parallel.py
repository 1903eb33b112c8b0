"""Envs that step side by side in worker processes, while the learner's process acts."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import DONE, REWARD, TRUNCATED, VALID, Fields
from lightning_rl.envs.adapters import copies
from lightning_rl.envs.base import Envs
from lightning_rl.envs.calls import Call, CallLog
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.ragged import joined
from lightning_rl.envs.serial import SerialEnvs
from lightning_rl.workers.pool import WAITED, WorkerPool
from lightning_rl.workers.shared import Arrays, SharedArrays
from lightning_rl.workers.worker import Supervision, WorkerLost


class _Host:
    """A worker's share of the envs, on its slice of the shared row."""

    def __init__(
        self,
        kind: type[SerialEnvs],
        factory: EnvFactory,
        layout: Layout,
        limit: int,
        index: int,
        part: slice,
        arrays: Arrays,
    ) -> None:
        self._waited = arrays.pop(WAITED)[index:]
        row = {key: array[part] for key, array in arrays.items()}
        self._envs = kind(copies(factory, len(row[REWARD])), layout, limit, row)
        self._is_ragged = bool(layout.ragged())

    def step(self, waited: float) -> list[Fault | Arrays]:
        self._waited[0] += waited
        self._envs.step()
        faults, self._envs.env_warnings = self._envs.env_warnings, []
        return [*faults, self.ragged()] if self._is_ragged else [*faults]

    def ragged(self) -> Arrays:
        """What has no fixed shape travels through the pipe."""
        return {key: value.numpy() for key, value in self._envs.ragged().items()}

    def adopt(self, calls: CallLog) -> None:
        self._envs.calls = calls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)


class ParallelEnvs(Envs):
    """`SerialEnvs` of some `kind`, divided among workers. The data is the same as in one process."""

    def __init__(
        self,
        factory: EnvFactory,
        layout: Layout,
        num_envs: int,
        replay_limit: int,
        workers: int,
        supervision: Supervision,
        kind: type[SerialEnvs] = SerialEnvs,
    ) -> None:
        shapes = {key: ((num_envs, *s), dtype) for key, (s, dtype) in layout.shapes().items()}
        shared = SharedArrays({**shapes, WAITED: ((workers,), torch.float64)})
        self.layout, self.row, self.env_warnings, self.calls = layout, shared.views(), [], CallLog()
        self._their_wait, self._our_wait = self.row.pop(WAITED), 0.0  # type: ignore[call-overload]
        host = functools.partial(_Host, kind, factory, layout, replay_limit)
        self._pool = WorkerPool(host, workers, num_envs, shared, supervision)
        self._is_ragged, self.waits = bool(layout.ragged()), kind.waits
        self._parts: list[Arrays] = [{}] * workers
        self._ragged: Fields = {}

    def ragged(self) -> Fields:
        if self._is_ragged and not self._ragged:
            parts = [{key: torch.from_numpy(value) for key, value in part.items()} for part in self._parts]
            self._ragged = joined(parts, 1)
        return self._ragged

    def _fetch_ragged(self, *indices: int) -> None:
        """After anything but a step, from these workers or else from all."""
        if not self._is_ragged:
            return
        for index in indices or range(len(self._parts)):
            self._pool.workers[index].call("ragged")
            self._parts[index], self._ragged = self._pool.workers[index].result(), {}

    def _each(self, method: str, *sequences: Sequence[Any]) -> list[Any]:
        for worker, part in zip(self._pool.workers, self._pool.parts, strict=True):
            worker.call(method, *(sequence[part] for sequence in sequences))
        return [worker.result() for worker in self._pool.workers]

    def start(self, seeds: Sequence[int]) -> None:
        self._pool.seeds = list(seeds)
        self._pool.ask_all("adopt", self.calls)
        self._each("start", seeds)
        self._fetch_ragged()

    def reset(self, seeds: Sequence[int]) -> None:
        for worker, part in zip(self._pool.workers, self._pool.parts, strict=True):
            worker.call("reset", seeds[part])
        for index, part in enumerate(self._pool.parts):
            try:
                self._pool.workers[index].result()
            except WorkerLost as loss:
                self._replace(index, loss)
                self._pool.workers[index].call("reset", seeds[part])
                self._pool.workers[index].result()
        self._fetch_ragged()

    def call(self, call: Call) -> list[Any]:
        return [result for results in self._pool.ask_all("call", call) for result in results]

    def step(self) -> np.ndarray | None:
        start, lost = time.perf_counter(), None
        self.row[VALID][:] = True
        for worker in self._pool.workers:
            worker.step()
        for index, worker in enumerate(self._pool.workers):
            try:
                answer = worker.result() or []
                if self._is_ragged:
                    self._parts[index], self._ragged = answer.pop(), {}
                self.env_warnings += answer
            except WorkerLost as loss:
                self._replace(index, loss)
                lost = ~self.row[VALID][:, 0]
        self._our_wait += time.perf_counter() - start
        return lost

    def _replace(self, index: int, loss: WorkerLost) -> None:
        worker, part = self._pool.replace(index, loss, self.calls)
        for request in (("adopt", self.calls), ("start", self._pool.seeds[part])):
            worker.call(*request)
            worker.result()
        for key, array in self.row.items():
            if key[0] == "next":  # It may be half written; make it a harmless filler.
                array[part] = key in (DONE, TRUNCATED) or key[-1] == "action_mask"
        self.row[VALID][part] = False
        self._fetch_ragged(index)

    def state_dict(self) -> list[StateDict]:
        states = []
        for worker, part in zip(self._pool.workers, self._pool.parts, strict=True):
            worker.call("state_dict")
            try:
                states += worker.result()
            except WorkerLost:
                if not self._pool.restarts:  # The run ends here, and its last checkpoint is still exact.
                    raise
                # The next step deals with the loss; until then, these envs cannot be restored.
                states += [{}] * (part.stop - part.start)
        return states

    def restore(self, states: list[StateDict], seeds: Sequence[int]) -> np.ndarray:
        self._pool.seeds = list(seeds)
        self._pool.ask_all("adopt", self.calls)
        lost = np.concatenate(self._each("restore", states, seeds))
        self._fetch_ragged()
        return lost

    def take_timings(self) -> dict[str, float]:
        timings = {"learner_wait": self._our_wait, "collector_wait": self._their_wait.mean()}
        self._their_wait[:] = self._our_wait = 0.0
        return timings

    def close(self) -> None:
        self._pool.close()
