"""What the Trainer iterates over."""

import itertools
from collections.abc import Iterator

import torch

from lightning_rl.core.aliases import StateDict


class CycleLoader:
    """A data loader whose batches are empty: the work happens inside the step.

    It has a length, or Lightning would read ahead, and a state, or Lightning would warn on resuming.
    """

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[torch.Tensor]:
        return itertools.repeat(torch.zeros(1), self._length)

    def state_dict(self) -> StateDict:
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        pass
