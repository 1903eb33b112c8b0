"""The few collectives that keep ranks in agreement. With one rank they cost nothing."""

import dataclasses
import datetime
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_rl.errors import RunError

_INTERFACE = "GLOO_SOCKET_IFNAME"


@functools.lru_cache(maxsize=1)
def _cpu_group(world: dist.ProcessGroup, nodes: int, timeout: datetime.timedelta | None) -> dist.ProcessGroup:
    # Counters and checkpoints live on the CPU, and NCCL would take them through GPU memory.
    if dist.get_backend(world) == "gloo":
        return world
    # Gloo would look up the host's name, which need not resolve where NCCL works.
    nccl = os.environ.get("NCCL_SOCKET_IFNAME", "")
    wanted = {nccl} if nodes > 1 else {"lo", "lo0"}
    chosen = None if _INTERFACE in os.environ else next(iter(wanted & psutil.net_if_addrs().keys()), None)
    if chosen:
        os.environ[_INTERFACE] = chosen
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RunError(
            f"The ranks cannot reach each other through gloo, which carries their counters. Set {_INTERFACE} "
            f"to a network interface that joins the nodes. ({str(error).splitlines()[0]})"
        ) from error
    finally:
        if chosen:
            del os.environ[_INTERFACE]


def as_one(tensors: Sequence[Tensor], function: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Apply a function to the tensors as one flat vector, and give the result in their shapes."""
    flat = function(torch.cat([tensor.flatten() for tensor in tensors]))
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


@dataclasses.dataclass(frozen=True)
class Ranks:
    """This process's place in the job. Every rank must call each method, in the same order."""

    rank: int = 0
    size: int = 1
    nodes: int = 1
    #: How long a collective waits for the slowest rank.
    timeout: datetime.timedelta | None = None

    @property
    def group(self) -> dist.ProcessGroup | None:
        """The process group for CPU tensors."""
        return _cpu_group(dist.group.WORLD, self.nodes, self.timeout) if self.size > 1 else None

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's CPU tensor, as `[ranks, ...]`."""
        if self.size == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.stack(parts)

    def exchange(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, its value on every rank."""
        if self.size == 1:
            return [[number] for number in numbers]
        return self.stack(torch.tensor(numbers)).T.tolist()

    def average_(self, tensor: Tensor) -> None:
        """Replace a tensor on the learner's device by its mean over ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor.div_(self.size)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The means over ranks of tensors on the learner's device, by one all-reduce."""
        if self.size == 1:
            return tensors

        def mean(flat: Tensor) -> Tensor:
            self.average_(flat)
            return flat

        return as_one(tensors, mean)

    def gather(self, state: Any) -> list[Any]:
        """Every rank's plain state, on rank 0. Tensors travel one by one, without pickling."""
        if self.size == 1:
            return [state]
        if self.rank > 0:
            outline = apply_to_collection(state, Tensor, torch.empty_like, device="meta")
            dist.send_object_list([outline], dst=0, group=self.group, device=torch.device("cpu"))
            apply_to_collection(state, Tensor, self._send)
            return []
        states = [state]
        for source in range(1, self.size):
            box = [None]
            dist.recv_object_list(box, src=source, group=self.group, device=torch.device("cpu"))
            states.append(apply_to_collection(box[0], Tensor, self._receive, source))
        return states

    def _send(self, tensor: Tensor) -> None:
        if tensor.numel():
            dist.send(tensor.reshape(-1).contiguous().view(torch.uint8), dst=0, group=self.group)

    def _receive(self, outline: Tensor, source: int) -> Tensor:
        tensor = torch.empty(outline.shape, dtype=outline.dtype)
        if tensor.numel():
            dist.recv(tensor.view(-1).view(torch.uint8), src=source, group=self.group)
        return tensor
