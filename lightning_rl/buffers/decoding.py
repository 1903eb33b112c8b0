"""Sampling a dataset whose images stay in their files."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict

from lightning_rl.buffers.base import split
from lightning_rl.buffers.dataset import DatasetBuffer
from lightning_rl.core.fields import FRAME, REWARD, Fields, flatten, to_tensordict
from lightning_rl.needs import Needs, Window
from lightning_rl.specs import Key

#: The rows or sequences that are drawn at a time, and the rows that `decoded` reads at a time.
_BLOCK, _PART = 256, 32
#: For each leaf, the images of some rows: all steps of the first row, then those of the second, and so on.
_Pictures: TypeAlias = dict[Key, list[np.ndarray]]


class Images(Protocol):
    """The images of a dataset, by the numbers of its rows.

    Attributes:
        shapes: For each leaf of the observation that it has, the shape of one uint8 image.
        checksum: Tells its files from others.
    """

    shapes: Mapping[Key, tuple[int, ...]]
    checksum: int

    def read(self, key: Key, frames: np.ndarray) -> Sequence[np.ndarray]:
        """One leaf's images in these rows, whose numbers rise. Several threads call this at once."""

    def close(self) -> None:
        """Close its files, until they are read again."""


def picture_bytes(images: Images, needs: Needs | None = None) -> int:
    """The size of one step's images, or of all that an agent with these needs gets for each row."""
    size = sum(map(math.prod, images.shapes.values()))
    if needs is None:
        return size
    window, shape = needs.window or Window(), needs.sequences
    following = window.history if window.of_next else 1
    size *= window.history + (following if needs.next_observation else 0)
    return size * (shape.burn_in + shape.length + shape.lookahead) // shape.length if shape else size


def decoded(rows: Fields, images: Images, *, with_next: bool) -> Fields:
    """Rows with images in place of each step's `FRAME`."""
    steps, frames = _frames(rows, with_next)
    parts = (_read(images, frames[start : start + _PART]) for start in range(0, len(frames), _PART))
    return _filled(rows, steps, images, parts)


def _frames(rows: Fields, with_next: bool) -> tuple[list[Key], np.ndarray]:
    """The steps that get images, such as `("next",)`, and their frames as `[rows, steps]`."""
    steps = [key[:-1] for key in rows if key[-1:] == FRAME and (with_next or key[0] != "next")]
    return steps, np.stack([rows[(*step, *FRAME)].cpu().numpy().ravel() for step in steps], 1)


def _read(images: Images, frames: np.ndarray) -> _Pictures:
    distinct, places = np.unique(frames.ravel(), return_inverse=True)
    found = {key: images.read(key, distinct) for key in images.shapes}
    return {key: [pictures[place] for place in places] for key, pictures in found.items()}


def _filled(rows: Fields, steps: list[Key], images: Images, parts: Iterable[_Pictures]) -> Fields:
    """Copies each image once, straight to its place, so that a part can be let go before the next."""
    batch, done = rows[REWARD].shape[:-1], 0
    pixels = {
        key: np.empty((len(steps), batch.numel(), *shape), np.uint8) for key, shape in images.shapes.items()
    }
    for part in parts:
        for key, pictures in part.items():
            for place, picture in enumerate(pictures, done):
                pixels[key][place % len(steps), place // len(steps)] = picture
        done += len(pictures)
    rows = {key: value for key, value in rows.items() if key[-1:] != FRAME}
    for key, by_step in pixels.items():
        for step, values in zip(steps, by_step, strict=True):
            rows[(*step, *key)] = torch.from_numpy(values).unflatten(0, batch)
    return rows


class DecodingBuffer(DatasetBuffer):
    """Has threads decode the rows of the next minibatch, while the learner works on the last.

    The n-th row or sequence depends only on n and the seed. So working ahead changes no result, and a count
    is all that a resume needs.

    Args:
        images: The dataset's.
        with_next: Whether losses read the next observation.
        workers: The number of threads.
        seed: Decides the rows.
        taken: The count to start from.
        arguments: Those of `DatasetBuffer`.

    Attributes:
        taken: The count. A resume sets it before the first minibatch.
    """

    def __init__(
        self, images: Images, with_next: bool, workers: int, seed: int, taken: int, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._images, self._with_next, self._seed, self.taken = images, with_next, seed, taken
        self._workers = workers
        self._pool: ThreadPoolExecutor | None = None
        self._ahead: collections.deque[Future[_Pictures]] = collections.deque()
        self._blocks: dict[int, Fields] = {}

    def draw(self, rows: int, rng: np.random.Generator) -> TensorDict:
        return to_tensordict(decoded(flatten(super().draw(rows, rng)), self._images, with_next=True))

    def minibatches(self, size: int, count: int, device: torch.device) -> Iterator[Fields]:
        for _ in range(count):
            yield from split(self.minibatch(size), 1, device)

    def minibatch(self, size: int, rng: np.random.Generator | None = None) -> Fields:
        items = size // self.sequences.length if self.sequences else size
        rows = self._upcoming(2 * items)
        steps, frames = _frames(rows, self._with_next)
        self._pool = self._pool or ThreadPoolExecutor(self._workers, "decoder")
        for item in frames.reshape(2 * items, -1)[len(self._ahead) :]:
            self._ahead.append(self._pool.submit(_read, self._images, item))
        self.taken += items
        futures = collections.deque(self._ahead.popleft() for _ in range(items))
        parts = (futures.popleft().result() for _ in range(items))
        return _filled({key: value[:items] for key, value in rows.items()}, steps, self._images, parts)

    def _upcoming(self, items: int) -> Fields:
        """The next rows or sequences, without their images."""
        first, offset = divmod(self.taken, _BLOCK)
        size = _BLOCK * (self.sequences.length if self.sequences else 1)
        draw = super().minibatch
        self._blocks = {
            number: self._blocks.get(number) or draw(size, np.random.default_rng([self._seed, number]))
            for number in range(first, first + math.ceil((offset + items) / _BLOCK))
        }
        rows = {}
        for key in self._blocks[first]:
            rows[key] = torch.cat([block[key] for block in self._blocks.values()])[offset : offset + items]
        return rows

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._ahead.clear()
        self._images.close()
