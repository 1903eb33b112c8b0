"""What a loss can know of its whole minibatch while it is given one microbatch of it."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

from torch import Tensor

from lightning_rl.errors import ConfigError

_KNOWN: contextvars.ContextVar[Iterator[Tensor] | None] = contextvars.ContextVar("known", default=None)


class NeedsAllRows(BaseException):
    """Stops a loss that has called `whole_minibatch`, until every microbatch has given its `values`."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values


def whole_minibatch(values: Tensor) -> Tensor:
    """In a loss: `values` `[rows, ...]` for all rows of this rank's minibatch, to take a statistic over.

    Without `microbatch_size` these are `values` themselves. With it, the loss first runs up to this call on
    every microbatch, so call it early. No gradient can flow through the result then.
    """
    if (known := _KNOWN.get()) is None:
        return values
    if values.requires_grad or not values.ndim:
        raise ConfigError(
            "microbatch_size: whole_minibatch and standardize take [rows, ...] values without a gradient, "
            "which could not reach the other microbatches. Detach them, or leave microbatch_size unset."
        )
    if (whole := next(known, None)) is None:
        raise NeedsAllRows(values)
    return whole


@contextlib.contextmanager
def knowing(results: Sequence[Tensor]) -> Iterator[None]:
    """The calls of `whole_minibatch` give these in turn, and the one after them raises `NeedsAllRows`."""
    token = _KNOWN.set(iter(results))
    try:
        yield
    finally:
        _KNOWN.reset(token)
