"""Local quadratic regression on the nearest points."""

import torch
from torch import Tensor

_RIDGE = 0.01
_BLOCK = 256


def nearest(queries: Tensor, points: Tensor, count: int) -> Tensor:
    """`[queries, count]`: the numbers of the nearest points, nearest first."""
    squares, count = points.square().sum(1), min(count, len(points))
    # One result and one scratch array: pieces kept between large temporaries would fragment the heap.
    found = torch.empty(len(queries), count, dtype=torch.long)
    scratch = points.new_empty(_BLOCK, len(points))
    for block, own in zip(queries.split(_BLOCK), found.split(_BLOCK), strict=True):
        distances = torch.addmm(squares, block, points.T, alpha=-2, out=scratch[: len(block)])
        own.copy_(distances.topk(count, largest=False).indices)
    return found


class LocalFit:
    """Predicts at fixed queries from any values at fixed points.

    A prediction stays within the values that it is made from, so fitting again and again cannot diverge.

    Args:
        queries: `[queries, size]`.
        points: `[points, size]`, all different.
        neighbours: From `nearest`.
        rows: `[queries, neighbours]`: how many rows of data each stands for. A fit takes the nearest
            points until it has as many rows as there are neighbours.

    Attributes:
        shares: `[queries, neighbours]`: each neighbour's part of those rows.
    """

    def __init__(self, queries: Tensor, points: Tensor, neighbours: Tensor, rows: Tensor) -> None:
        rows = rows * (rows.cumsum(1) - rows < neighbours.shape[1])
        self.shares = rows / rows.sum(1, keepdim=True)
        # A neighbour without a share must not widen the range of values either.
        heaviest = neighbours.gather(1, rows.argmax(1, keepdim=True))
        self.neighbours = torch.where(rows > 0, neighbours, heaviest)
        blocks = zip(*(part.split(_BLOCK) for part in (queries, self.neighbours, self.shares)), strict=True)
        self._weights = torch.cat([_weights(query, points[near], share) for query, near, share in blocks])

    def __call__(self, values: Tensor) -> Tensor:
        """`[points]` to `[queries]`."""
        near = values[self.neighbours]
        return (near * self._weights).sum(1).clamp(*near.aminmax(dim=1))


def _weights(queries: Tensor, near: Tensor, shares: Tensor) -> Tensor:
    """Ridge regression on the offsets from the query and their products, solved in its dual form.

    Without the products, each fit would blur the values a little, and that adds up over an episode.
    """
    offsets, root = near - queries[:, None], shares.sqrt()
    inner = offsets @ offsets.mT
    reach = (inner.diagonal(0, 1, 2) * shares).sum(1) + 1e-9
    kernel = inner + inner.square() / reach[:, None, None]
    means = kernel @ shares[..., None]
    wanted = shares[:, None] @ means - means  # The query's own offsets are 0.
    gram = (kernel - means.mT + wanted) * root[..., None] * root[:, None]
    variances = (shares[:, None] @ (offsets - shares[:, None] @ offsets).square())[:, 0]
    ridge = _RIDGE * variances.sum(1) / (variances > 1e-12).sum(1).clamp_min(1) + 1e-6
    gram.diagonal(0, 1, 2).add_(ridge[:, None])
    return shares + root * torch.linalg.solve(gram, wanted * root[..., None])[..., 0]
