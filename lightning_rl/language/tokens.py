"""Token ids as lists, and as the arrays of one width that rows hold."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Tokens: TypeAlias = list[int]
#: Fills an array after its tokens. It is no id, since a model's pad token may be its end token.
PADDING = -1


def padded(tokens: Sequence[int], width: int) -> np.ndarray:
    """`[width]` ids."""
    array = np.full(width, PADDING, np.int32)
    array[: len(tokens)] = tokens
    return array


def unpadded(array: Any) -> Tokens:
    """The ids in a `[width]` array or tensor of any type."""
    return list(map(int, array[array != PADDING].tolist()))


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """How many tokens two sequences begin with alike."""
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
