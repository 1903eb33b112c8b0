"""A dataset of any size, as pieces that each fit in memory."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from lightning_rl.buffers.decoding import Images
from lightning_rl.core.fields import REWARD
from lightning_rl.datasets.transitions import Transitions, joined
from lightning_rl.errors import ConfigError
from lightning_rl.specs import Key

#: About how large a piece is. The order of a run's rows follows from it, so it must not depend on the host.
PIECE_BYTES = 64 << 20


class Dataset:
    """Whole episodes. It reads them once when it is made, and keeps them if they are a single piece.

    Args:
        read: Gives the pieces, alike at each call. All have the same layout and columns.
        path: What it is read from, if checkpoints are to name it instead of holding its rows.
        images: The leaves of the observation that stay in their files. Pieces hold `FRAME` in their place.

    Attributes:
        layout: The shape of a transition.
        no_rewards: As for `Transitions`.
        count: The number of pieces.
        lengths: The rows of each episode.
        learnable: Those of them that have a next observation.
        sums: A number for each episode, from its observations and actions.
        checksum: Tells it from any other dataset.
    """

    def __init__(
        self, read: Callable[[], Iterator[Transitions]], path: str | None = None, images: Images | None = None
    ) -> None:
        self._read, self.path, self.images = read, path, images
        checksums: dict[Key, int] = {}
        by_episode, self._bytes, self.count = [], 0, 0
        for piece in _with_progress(read(), "Checking the dataset", None):
            self.layout, self.no_rewards, lengths = piece.layout, piece.no_rewards, piece.lengths()
            self._only = None if self.count else piece
            self.count += 1
            lost = 0 if piece.dangling is None else piece.dangling[piece.index].numpy()[lengths.cumsum() - 1]
            by_episode.append((lengths, lengths - lost, piece.sums()))
            self._bytes += piece.nbytes
            for key, values in piece.columns.items():
                if key[:2] != ("next", "info"):
                    checksums[key] = _checksum(values, checksums.get(key, 0))
        if not by_episode:
            raise ConfigError("dataset has no episodes.")
        self.lengths, self.learnable, self.sums = map(np.concatenate, zip(*by_episode, strict=True))
        self.checksum = [checksums[key] for key in sorted(checksums)] + ([images.checksum] if images else [])

    def pieces(self, chosen: np.ndarray) -> Iterator[Transitions]:
        """The episodes for which `chosen` is true."""
        return filter(len, (piece.only(rows) for piece, (rows,) in self._pass([chosen])))

    def _pass(self, chosen: Sequence[np.ndarray]) -> Iterator[tuple[Transitions, list[np.ndarray]]]:
        """Each piece, with a mask of its rows for each of these masks of all episodes."""
        first, pieces = 0, self._read() if self._only is None else [self._only]
        for piece in _with_progress(pieces, "Loading the dataset", int(self.lengths.sum())):
            lengths = piece.lengths()
            if not np.array_equal(lengths, self.lengths[first : first + len(lengths)]):
                break
            yield piece, [each[first : first + len(lengths)].repeat(lengths) for each in chosen]
            first += len(lengths)
        if first != len(self.lengths):
            raise ConfigError(f"dataset: {self.path} has changed while it was being read.")

    def in_memory(self, chosen: Sequence[np.ndarray]) -> list[Transitions]:
        """Each of these sets of episodes; of a large set, as many evenly spaced ones as make a piece."""
        kept = [np.zeros_like(each) for each in chosen]
        for each, own in zip(chosen, kept, strict=True):
            numbers = np.flatnonzero(each)
            size = self._bytes * (self.lengths[each].sum() / self.lengths.sum())
            step = min(math.ceil(size / PIECE_BYTES), len(numbers) // 2) if self.count > 1 else 1
            own[numbers[:: max(step, 1)]] = True
        found = [[joined([piece.only(rows)]) for rows in masks] for piece, masks in self._pass(kept)]
        return [joined(parts) for parts in zip(*found, strict=True)]


@dataclasses.dataclass
class Selection:
    """The transitions to learn from, which are in the `chosen` episodes of a dataset.

    Attributes:
        is_learnt: Whether the statistics of the agent that is resumed have counted these very rows.
    """

    dataset: Dataset
    chosen: np.ndarray
    is_learnt: bool = False

    def __post_init__(self) -> None:
        if not len(self):
            raise ConfigError(
                "dataset: no row is followed by another of its episode. If each row is a whole episode, "
                "give a terminated column; else check episode in columns."
            )

    def __len__(self) -> int:
        return int(self.dataset.learnable[self.chosen].sum())

    def pieces(self) -> Iterator[Transitions]:
        """Its rows, none of which lacks a next observation."""
        return filter(len, (piece.learnable() for piece in self.dataset.pieces(self.chosen)))

    @property
    def fingerprint(self) -> list[int]:
        """Tells these rows from others, wherever their files are."""
        return [len(self), zlib.crc32(self.chosen.tobytes()), *self.dataset.checksum]

    def has_fingerprint(self, saved: object) -> bool:
        """Whether a checkpoint's is of these rows. Older ones cover only the rewards and the actions."""
        checksums = dict.fromkeys((REWARD, *self.dataset.layout.spec.actions), 0)
        if not isinstance(saved, list) or len(saved) != 1 + len(checksums):
            return saved == self.fingerprint
        for piece in self.pieces():
            checksums = {key: _checksum(piece.column(key).float(), old) for key, old in checksums.items()}
        return saved == [len(self), *checksums.values()]


def _checksum(values: Tensor, before: int) -> int:
    values = values.float() if values.is_floating_point() else values
    return zlib.crc32(values.contiguous().numpy().data, before)


def _with_progress(pieces: Iterable[Transitions], title: str, rows: int | None) -> Iterator[Transitions]:
    is_quiet = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
    with tqdm(desc=title, total=rows, leave=False, disable=is_quiet, unit=" rows", delay=2) as progress:
        for piece in pieces:
            yield piece
            progress.update(len(piece))
