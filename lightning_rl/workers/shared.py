"""Arrays that a process shares with those that it spawns."""

import math
import multiprocessing
import os
import shutil
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from lightning_rl.errors import ConfigError

_ALIGNMENT = 64
#: Where Linux keeps shared memory. Other systems take it from ordinary memory.
SHARED_MEMORY = "/dev/shm"

Arrays: TypeAlias = dict[Any, np.ndarray]


class SharedArrays:
    """One block of memory that has no name in the file system, so no crash can leave it behind.

    It reaches a process as an argument at its start.
    """

    def __init__(self, shapes: Mapping[Any, tuple[tuple[int, ...], torch.dtype]]) -> None:
        self._places: dict[Hashable, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}
        size = 0
        for key, (shape, dtype) in shapes.items():
            self._places[key] = (size, shape, torch.empty(0, dtype=dtype).numpy().dtype)
            size += math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        if os.path.isdir(SHARED_MEMORY) and size > (free := shutil.disk_usage(SHARED_MEMORY).free):
            raise ConfigError(
                f"workers need {size / 1e6:,.0f} MB of shared memory, but {SHARED_MEMORY} has "
                f"{free / 1e6:,.0f} MB free. Enlarge it (docker run --shm-size), or lower num_envs."
            )
        self._memory = multiprocessing.get_context("spawn").RawArray("B", size)

    def views(self) -> Arrays:
        """The arrays."""
        return {
            key: np.ndarray(shape, dtype, memoryview(self._memory), offset)
            for key, (offset, shape, dtype) in self._places.items()
        }
