"""Collectors that act in their own processes while the learner trains.

Each cycle the learner publishes its policy and orders a chunk, then takes the chunk that it ordered
`lag` cycles ago. That is the whole rate limiter: collectors wait when they have no order, and the
learner waits when its chunk is not ready. Every order has its own block of shared memory for the
policy and the chunk, which nobody else touches while it is open. So nothing is read half-written,
and the data does not depend on timing.
"""

import collections
import copy
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.collect.acting import Acting, tensors_of
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.source import Chunk, Request, Source
from lightning_rl.core import private_torch
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import REWARD, VALID
from lightning_rl.core.seeds import derive, global_state, restore_globals, seed_globals
from lightning_rl.envs.adapters import open_envs
from lightning_rl.envs.calls import Call, CallLog
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.ragged import joined
from lightning_rl.policy.policy import BasePolicy
from lightning_rl.workers.pool import WAITED, WorkerPool
from lightning_rl.workers.shared import Arrays, SharedArrays
from lightning_rl.workers.worker import Supervision, WorkerLost

_CPU = torch.device("cpu")
# Keys in shared memory, beside those of a chunk's fields and the numbers of the policy's tensors.
_ORDER, _TAKEN, _LOST = "order", "taken", "lost"


def _shareable(policy: BasePolicy) -> list[torch.Tensor]:
    """Its tensors. NumPy has no bfloat16, so those are seen as integers of the same bits."""
    return [t.view(torch.int16) if t.dtype == torch.bfloat16 else t for t in tensors_of(policy)]


class _Host:
    """A collector with its own copy of the policy, which fills the blocks in turn."""

    def __init__(
        self,
        factory: EnvFactory,
        layout: Layout,
        limit: int,
        policy: BasePolicy,
        index: int,
        part: slice,
        arrays: Arrays,
    ) -> None:
        envs = open_envs(factory, layout, part.stop - part.start, limit)
        self._collector = Collector(envs, Acting(envs, policy, _CPU))
        self._tensors = [tensor.numpy() for tensor in _shareable(policy)]
        self._arrays, self._index, self._part = arrays, index, part
        self.call, self.close = self._collector.call, self._collector.close

    def start(self, seeds: Sequence[int], block: int, state: StateDict | None, calls: CallLog) -> int:
        self._block, self._collector.envs.calls = block, calls
        seed_globals(derive(seeds[0], "acting"))
        if state is None:
            self._collector.start(seeds)
            return 0
        lost = self._collector.restore(state, seeds)
        restore_globals(state["random"], _CPU)
        return lost

    def step(self, waited: float) -> list[Fault | Arrays]:
        arrays, block = self._arrays, self._block
        self._block = (block + 1) % len(arrays[_ORDER])
        arrays[WAITED][self._index] += waited
        for number, tensor in enumerate(self._tensors):
            tensor[...] = arrays[number][block]
        chunk = self._collector.collect(*arrays[_ORDER][block].tolist())
        arrays[_TAKEN][block, self._index] = steps = chunk.fields[REWARD].shape[1]
        arrays[_LOST][block, self._part] = False if chunk.lost is None else chunk.lost
        arrays[VALID][block, self._part] = True
        fields = {key: value.cpu().numpy() for key, value in chunk.fields.items()}
        for key in fields.keys() & arrays.keys():
            arrays[key][block, self._part, :steps] = fields.pop(key)
        # What has no fixed shape travels through the pipe.
        return [*chunk.env_warnings, fields] if fields else [*chunk.env_warnings]

    def state_dict(self) -> StateDict:
        return self._collector.state_dict() | {"random": global_state(_CPU)}


@dataclasses.dataclass
class _Order:
    steps: int
    block: int = -1
    chunk: Chunk | None = None


class AsyncCollector(Source):
    """Takes its chunks from worker processes that act by themselves.

    Args:
        factory: Makes the envs.
        layout: The shape of a transition.
        num_envs: The envs of all workers together.
        replay_limit: The most actions to keep for restoring an env.
        workers: The number of processes.
        supervision: How they are run and watched.
        policy: The learner's policy.
        steps: The steps of a full chunk.
        lag: How many cycles ahead of the learner the collectors may be.
    """

    def __init__(
        self,
        factory: EnvFactory,
        layout: Layout,
        num_envs: int,
        replay_limit: int,
        workers: int,
        supervision: Supervision,
        policy: BasePolicy,
        steps: int,
        lag: int,
    ) -> None:
        self._policy, self._blocks, tensors = policy, lag + 1, _shareable(policy)
        fields = layout.stored()
        self._keys, self._is_ragged = list(fields), bool(layout.ragged())
        shapes: dict[Any, Any] = {k: ((num_envs, steps, *s), d) for k, (s, d) in fields.items()}
        shapes |= {number: (tuple(t.shape), t.dtype) for number, t in enumerate(tensors)}
        shapes |= {_ORDER: ((2,), torch.int64), _TAKEN: ((workers,), torch.int64)}
        shapes[_LOST] = ((num_envs,), torch.bool)
        shapes = {key: ((self._blocks, *shape), dtype) for key, (shape, dtype) in shapes.items()}
        shared = SharedArrays(shapes | {WAITED: ((workers,), torch.float64)})
        self._arrays = shared.views()
        published = [torch.from_numpy(self._arrays[n]) for n in range(len(tensors))]
        self._published = [[tensor[block] for tensor in published] for block in range(self._blocks)]
        copied = copy.deepcopy(policy).cpu()
        host = functools.partial(_Host, factory, layout, replay_limit, copied)
        self._orders: collections.deque[_Order] = collections.deque()
        self._placed, self._our_wait, self._their_wait = 0, 0.0, 0.0
        self._replaced, self.calls = np.zeros(num_envs, bool), CallLog()
        self._pool = WorkerPool(host, workers, num_envs, shared, supervision)

    def start(self, seeds: Sequence[int]) -> None:
        self.restore({"workers": [None] * len(self._pool.workers), "chunks": []}, seeds)

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        self._pool.seeds = list(seeds)
        for worker, part, own in zip(self._pool.workers, self._pool.parts, state["workers"], strict=True):
            worker.call("start", seeds[part], 0, own, self.calls)
        for chunk in (Chunk(**saved) for saved in state["chunks"]):
            self._orders.append(_Order(chunk.fields[REWARD].shape[1], chunk=chunk))
        return sum(worker.result() for worker in self._pool.workers)

    def next(self, request: Request) -> Chunk:
        budget = request.budget
        frames = request.frames + budget.envs * sum(order.steps for order in self._orders)
        while len(self._orders) < self._blocks and frames < budget.total:
            block, plan = self._placed % self._blocks, budget.plan(frames)
            private_torch.foreach_copy_(self._published[block], _shareable(self._policy))
            self._arrays[_ORDER][block] = plan
            for worker in self._pool.workers:
                worker.step()
            self._orders.append(_Order(plan[0], block))
            self._placed += 1
            self.calls.steps += plan[0]
            frames += budget.envs * plan[0]
        chunk = self._receive(self._orders[0])
        self._orders.popleft()
        return chunk

    def metrics(self) -> dict[str, float]:
        """How many chunks are ordered and not yet taken: the policy's lag, in cycles."""
        return {"policy_lag": len(self._orders)}

    def _receive(self, order: _Order) -> Chunk:
        if order.chunk is None:
            start = time.perf_counter()
            answers = [self._await(index) for index in range(len(self._pool.workers))]
            self._our_wait += time.perf_counter() - start
            arrays, block = self._arrays, order.block
            steps = arrays[_TAKEN][block].min()
            keys = (key for key in self._keys if key != VALID or not arrays[key][block].all())
            fields = {key: torch.from_numpy(arrays[key][block, :, :steps].copy()) for key in keys}
            if self._is_ragged:
                parts = [{k: torch.from_numpy(v[:, :steps]) for k, v in a.pop().items()} for a in answers]
                fields |= joined(parts, 2)
            env_warnings = [warning for answer in answers for warning in answer]
            lost = arrays[_LOST][block] | self._replaced
            self._replaced[:] = False
            order.chunk = Chunk(fields, lost if lost.any() else None, env_warnings)
        return order.chunk

    def _await(self, index: int) -> list[Any]:
        while True:
            try:
                return self._pool.workers[index].result() or []
            except WorkerLost as loss:
                self._replace(index, loss)

    def _replace(self, index: int, loss: WorkerLost) -> None:
        worker, part = self._pool.replace(index, loss, self.calls)
        waiting = [order for order in self._orders if not order.chunk]
        block = (self._placed - len(waiting)) % self._blocks
        worker.call("start", self._pool.seeds[part], block, None, self.calls)
        worker.result()
        self._replaced[part] = True
        for _ in waiting:
            worker.step()

    def call(self, call: Call) -> list[Any]:
        for order in self._orders:
            self._receive(order)
        return [result for results in self._pool.ask_all("call", call) for result in results]

    def state_dict(self) -> StateDict:
        """Waits for the chunks in flight and saves them too. The run is not changed by that."""
        chunks = [{"fields": c.fields, "lost": c.lost} for c in map(self._receive, self._orders)]
        return {"workers": self._pool.ask_all("state_dict"), "chunks": chunks}

    def take_timings(self) -> dict[str, float]:
        total = float(self._arrays[WAITED].mean())
        timings = {"learner_wait": self._our_wait, "collector_wait": total - self._their_wait}
        self._our_wait, self._their_wait = 0.0, total
        return timings

    def close(self) -> None:
        self._pool.close()
