"""The on-policy buffers: one chunk, sampled in shuffled passes."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.buffers.base import Buffer, groups, row_bytes, split, transitions
from lightning_rl.core.fields import DONE, RESTART, REWARD, VALID, WEIGHT, Fields, to_tensordict
from lightning_rl.core.ranks import Ranks
from lightning_rl.needs import Sequences


class RolloutBuffer(Buffer):
    """Holds the latest chunk, on `device` or else where it was collected.

    Minibatches are consecutive slices of one permutation after another. All thus have the same
    size, and no row is left out, whether or not that size divides the chunk.
    """

    def __init__(self, seed: int, window: Sequences | None, device: torch.device | None = None) -> None:
        self.rng, self.window, self._device = np.random.default_rng(seed), window, device
        self._rows: Fields = {}
        self._items: Fields = {}

    def __len__(self) -> int:
        return len(self._rows.get(REWARD, ()))

    def write(self, chunk: Fields) -> None:
        chunk = {key: value.to(self._device) for key, value in chunk.items()}
        self._rows = transitions(chunk)
        self._items = _sequences(chunk, self.window.length) if self.window else self._steps(chunk)

    def _steps(self, chunk: Fields) -> Fields:
        return self._rows

    def minibatches(self, size: int, count: int, device: torch.device) -> Iterator[Fields]:
        if not count:
            return
        items = len(self._items[REWARD])
        size //= self.window.length if self.window else 1
        passes = [self.rng.permutation(items) for _ in range(math.ceil(count * size / items))]
        order = torch.from_numpy(np.concatenate(passes)).to(self._items[REWARD].device)
        for group in groups(count, size * row_bytes(self._items)):
            index, order = order[: group * size], order[group * size :]
            rows = {key: value.index_select(0, index) for key, value in self._items.items()}
            yield from split(rows, group, device)

    def draw(self, rows: int, rng: np.random.Generator) -> TensorDict:
        index = torch.from_numpy(rng.integers(len(self), size=rows))
        return to_tensordict({key: value[index] for key, value in self._rows.items()})


class EpisodesBuffer(RolloutBuffer):
    """Holds the latest chunk of whole episodes, whose number of rows differs between cycles and ranks.

    Each of `passes` divides it evenly into minibatches, which padding makes equally large on all ranks. Their
    `weight` is such that the mean over a pass and all ranks is that over the real rows.
    """

    def __init__(
        self,
        seed: int,
        window: Sequences | None,
        passes: int,
        ranks: Ranks,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(seed, window, device)
        self._passes, self._ranks = passes, ranks

    def _steps(self, chunk: Fields) -> Fields:
        steps = {key: value.flatten(0, 1) for key, value in chunk.items()}
        steps[WEIGHT] = steps.pop(VALID).to(chunk[REWARD].dtype)
        return steps

    def minibatches(self, size: int, count: int, device: torch.device) -> Iterator[Fields]:
        if not count:
            return
        weight, parts = self._items[WEIGHT], count // self._passes
        real = weight.flatten(1).any(1).cpu().nonzero()[:, 0].numpy()
        items, rows = self._ranks.exchange(len(real), len(self))
        places = math.ceil(max(items) / parts) * parts
        scale = places * weight[0].numel() * self._ranks.size / sum(rows)
        for _ in range(self._passes):
            order = np.full(places, -1)
            order[: len(real)] = self.rng.permutation(real)
            for index in torch.from_numpy(order).to(weight.device).view(-1, parts).T:
                rows = index % len(weight)
                minibatch = {key: value.index_select(0, rows) for key, value in self._items.items()}
                minibatch[WEIGHT] *= scale
                minibatch[WEIGHT][index < 0] = 0
                yield from split(minibatch, 1, device)


def _sequences(chunk: Fields, length: int) -> Fields:
    """Cut each env's steps into sequences of `length`. The state restarts with every episode."""
    chunk = dict(chunk)
    steps, valid = chunk[REWARD].shape[1], chunk.pop(VALID, None)
    weight = torch.ones_like(chunk[REWARD]) if valid is None else valid.to(chunk[REWARD].dtype)
    chunk = chunk | {WEIGHT: weight, RESTART: (chunk[DONE] | (weight == 0)).roll(1, 1)}
    time = torch.arange(math.ceil(steps / length) * length, device=weight.device)
    padded = {key: value[:, time.clamp(max=steps - 1)] for key, value in chunk.items()}
    padded[WEIGHT][:, steps:] = 0
    padded[RESTART][:, ::length] = True
    return {key: value.unflatten(1, (-1, length)).flatten(0, 1) for key, value in padded.items()}
