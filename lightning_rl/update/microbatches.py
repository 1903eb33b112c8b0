"""The gradient of a minibatch, from one pass over each of its pieces."""

import dataclasses
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core import private_torch
from lightning_rl.core.fields import Fields
from lightning_rl.core.seeds import isolated
from lightning_rl.errors import ConfigError
from lightning_rl.losses.minibatch import NeedsAllRows, knowing
from lightning_rl.update.backend import GradientBackend
from lightning_rl.update.objective import Loss, Metrics

#: On so few rows, a statistic of all differs grossly from those of each half.
_PROBED_ROWS = 4
_TOLERANCE = 0.05


class Pass(NamedTuple):
    """What a forward and a backward pass give."""

    loss: Tensor
    metrics: Metrics
    gradients: Sequence[Tensor]


class Passes(Protocol):
    """Runs one objective on some rows."""

    def forward(self, rows: Fields, *, is_last: bool = True) -> Loss:
        """Its loss. Gradients are to be reduced over ranks after the last of an update's passes."""

    def backward(self, loss: Tensor) -> Sequence[Tensor]:
        """The gradients of its parameters."""


@dataclasses.dataclass(frozen=True)
class Microbatches:
    """Divides minibatches.

    Attributes:
        size: The most rows, or sequences, of one pass.
        buffers: The agent's, by name. A loss that moves one does so by a statistic over rows.
    """

    size: int
    buffers: Mapping[str, Tensor]

    def accumulate(self, rows: Fields, passes: Passes) -> Pass:
        """What one pass over all `rows` would give, if the loss is a mean over them."""
        count, versions = _count(rows), list(map(private_torch.version, self.buffers.values()))
        pieces = [{k: v[at : at + self.size] for k, v in rows.items()} for at in range(0, count, self.size)]
        # A loss may run twice on a piece, and must draw the same numbers both times.
        seeds = torch.randint(2**31, (len(pieces),), device="cpu").tolist()
        known: list[Tensor] = []

        def run(index: int) -> Loss:
            with knowing(known), isolated(seeds[index], next(iter(rows.values())).device):
                return passes.forward(pieces[index], is_last=index == len(pieces) - 1)

        shares = [_count(piece) / count for piece in pieces]
        results: list[Loss] = []
        sums: list[Tensor] = []
        while (index := len(results)) < len(pieces):
            try:
                loss, metrics = run(index)
            except NeedsAllRows:
                known.append(torch.cat(list(_values(run, len(pieces)))))
                continue
            self._refuse_moved(versions)
            gradients = passes.backward(loss * shares[index])
            # Autograd may give one tensor for two parameters, so the first are copied.
            sums = list(map(Tensor.add_, sums, gradients)) if index else [g.clone() for g in gradients]
            del gradients
            results.append((loss.detach(), {name: value.detach() for name, value in metrics.items()}))
        return Pass(*_joined(results, shares), sums)

    def _refuse_moved(self, versions: list[int]) -> None:
        for (name, buffer), before in zip(self.buffers.items(), versions, strict=True):
            if private_torch.version(buffer) != before:
                raise ConfigError(
                    f"microbatch_size: {name.rpartition('.')[0] or name} keeps statistics of each minibatch, "
                    "as batch norm does, and would see only a piece of it. Freeze it, use layer norm, or "
                    "lower batch_size instead."
                )

    def check(self, rows: Fields, passes: Passes, backend: GradientBackend, objective: str) -> None:
        """Refuse a loss that gives other gradients for a few rows than for their halves.

        Of a loss that draws random numbers, this can tell nothing.
        """
        if (count := min(self.size, _PROBED_ROWS)) < 2:
            return
        few = {key: value[:count] for key, value in rows.items()}

        def gradients(size: int, seed: int) -> Sequence[Tensor]:
            with isolated(seed, torch.device("cpu")):
                return dataclasses.replace(self, size=size).accumulate(few, passes).gradients

        def next_numbers(run: Callable[[Fields], object]) -> list[float]:
            with isolated(0, device := next(iter(rows.values())).device), torch.no_grad():
                run(few)
                torchs = (torch.rand((), device=each).item() for each in ("cpu", device))
                return [random.random(), np.random.random(), *torchs]

        draws = next_numbers(passes.forward) != next_numbers(len)
        first = gradients(count, 0)
        noise, difference = (
            backend.norm(list(map(Tensor.sub_, gradients(size, 1), first))) for size in (count, count // 2)
        )
        allowed = _TOLERANCE * backend.norm(first) + 1e-6
        is_random, differs = backend.ranks.exchange(
            int(draws or noise > allowed / 100), int(difference > allowed)
        )
        if any(differs) and not any(is_random):
            raise ConfigError(
                f"microbatch_size: the loss of {objective!r} is no mean over independent rows, so its pieces "
                "would give another gradient. Use means and not sums, no batch norm, and take any other "
                "statistic over rows with whole_minibatch or standardize."
            )


def _count(rows: Fields) -> int:
    return len(next(iter(rows.values())))


def _values(run: Callable[[int], Loss], pieces: int) -> Iterator[Tensor]:
    """What each piece gives to the first call of `whole_minibatch` whose result is not yet known."""
    for index in range(pieces):
        try:
            with torch.no_grad():
                run(index)
        except NeedsAllRows as stop:
            yield stop.values
        else:
            raise ConfigError("microbatch_size: a loss must call whole_minibatch alike for all rows.")


def _joined(results: Sequence[Loss], shares: Sequence[float]) -> Loss:
    def mean(values: Iterable[Tensor]) -> Tensor:
        means = (value.mean() if value.is_floating_point() else value.float().mean() for value in values)
        return torch.stack(list(map(torch.mul, means, shares))).sum()

    metrics = {name: mean(own[name] for _, own in results) for name in results[0][1]}
    if "td_error" in metrics:
        metrics["td_error"] = torch.cat([own["td_error"] for _, own in results])
    return mean(loss for loss, _ in results), metrics
