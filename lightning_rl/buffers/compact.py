"""Storage that keeps each frame of an image observation once."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from lightning_rl.buffers.storage import Allocator, Storage, leading
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields
from lightning_rl.specs import Key

# Room for the extra frame that each episode's end brings, before the pool has to grow.
_SLACK = 1.02


class FramePool:
    """Reference-counted frames. A new frame that equals a recent one of its env shares its index.

    Matching by content needs no assumption about stacking, padding, resets or n-step rows.
    """

    def __init__(self, shape: tuple[int, ...], rows: int, num_envs: int, span: int) -> None:
        self.shape = shape
        stacked = len(shape) == 4 or (len(shape) == 3 and shape[0] <= shape[-1])
        self.stack = shape[0] if stacked else 1
        self.frame_bytes = math.prod(shape) // self.stack
        self._remembered = self.stack * (span + 2)
        self.capacity = int(rows * _SLACK) + num_envs * self._remembered
        self._recent: list[dict[bytes, int]] = [{} for _ in range(num_envs)]
        self._free: list[int] = []
        self.used = 0

    def allocate(self, allocator: Allocator) -> None:
        """Make room for `capacity` frames, keeping those in use."""
        frames = allocator.empty((self.capacity, self.frame_bytes), torch.uint8)
        references = np.zeros(self.capacity, np.int32)
        if self.used:
            frames[: self.used], references[: self.used] = self.frames, self._references
        self.frames: Tensor = frames
        self._references: np.ndarray = references
        self._allocator = allocator

    def add(self, env: int, image: np.ndarray) -> list[int]:
        """The indices of an image's frames, each with one more reference."""
        recent, indices = self._recent[env], []
        for frame in image.reshape(self.stack, -1):
            content = frame.tobytes()
            index = recent.pop(content, None)
            if index is None:
                index = self._free_index()
                self.frames[index] = torch.from_numpy(frame)
                self._references[index] = 1  # That of `recent`.
            recent[content] = index
            self._references[index] += 1
            indices.append(index)
            if len(recent) > self._remembered:
                self.release([recent.pop(next(iter(recent)))])
        return indices

    def release(self, indices: list[int]) -> None:
        """Drop one reference to each index."""
        for index in indices:
            self._references[index] -= 1
            if not self._references[index]:
                self._free.append(index)

    def _free_index(self) -> int:
        if self._free:
            return self._free.pop()
        if self.used == self.capacity:
            self.capacity = math.ceil(self.capacity * 1.25)
            self._allocator.check(self.capacity * self.frame_bytes)
            self.allocate(self._allocator)
        self.used += 1
        return self.used - 1


class CompactStorage(Storage):
    """A `Storage` whose rows hold indices in a `FramePool` in place of images.

    Args:
        capacity: The number of rows.
        allocator: Where rows and frames live.
        images: The observation keys to store so, and their shapes.
        num_envs: Row `i` belongs to env `i % num_envs`.
        span: The most env steps between a row's observation and its next one.
    """

    def __init__(
        self,
        capacity: int,
        allocator: Allocator,
        images: Mapping[Key, tuple[int, ...]],
        num_envs: int,
        span: int,
    ) -> None:
        super().__init__(capacity, allocator)
        self._num_envs = num_envs
        self._pools = {
            (key, ("next", *key)): FramePool(shape, capacity, num_envs, span) for key, shape in images.items()
        }
        self._occupied = np.zeros(capacity, bool)

    def write(self, index: np.ndarray, rows: Fields) -> None:
        rows = dict(rows)
        images = {keys: [rows[key].cpu().numpy() for key in keys] for keys in self._pools}
        for keys, pool in self._pools.items():
            rows |= {key: torch.empty(len(index), pool.stack, dtype=torch.int32) for key in keys}
        if not self.fields:
            self.allocate(rows, sum(pool.capacity * pool.frame_bytes for pool in self._pools.values()))
            for pool in self._pools.values():
                pool.allocate(self.allocator)
        overwritten = torch.from_numpy(index[self._occupied[index]])
        for keys, pool in self._pools.items():
            for key in keys:
                pool.release(self.fields[key][overwritten].flatten().tolist())
            for i, env in enumerate(index % self._num_envs):
                for key, batch in zip(keys, images[keys], strict=True):
                    rows[key].numpy()[i] = pool.add(env, batch[i])
        self._occupied[index] = True
        super().write(index, rows)

    def read(self, index: np.ndarray, keys: Collection[Key] | None = None) -> Fields:
        rows = super().read(index, keys)
        for pooled, pool in self._pools.items():
            for key in rows.keys() & pooled:
                rows[key] = self.allocator.select(pool.frames, rows[key].flatten()).view(-1, *pool.shape)
        return rows

    def state_dict(self, rows: int) -> StateDict:
        pools = [
            {"keys": keys, "shape": pool.shape, "frames": leading(pool.frames, pool.used)}
            for keys, pool in self._pools.items()
            if pool.used
        ]
        return super().state_dict(rows) | {"pools": pools}
