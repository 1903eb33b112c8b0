"""Operations that a trace records in another form, which compiles to faster code on a CPU."""

from collections.abc import Callable
from types import NotImplementedType
from typing import Any

import torch
from torch import Tensor

from lightning_rl.compiler import openblas

aten = torch.ops.aten
# A product with a side this short is a cheap loop that fuses with its neighbours.
_THIN = 4
# MKL is two to ten times slower with fewer columns than this than with as few rows.
_NARROW = 32
# With more elements than this in a matrix, the order in which they are read matters more than fusion.
_LARGE = 1 << 14
# With fewer multiplications than this in a product, leaving the graph for NumPy costs too much.
_HEAVY = 1 << 21


def computed_once(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The same tensors, all of one shape, which compiled code must store before it goes on.

    Inductor would otherwise work a cheap-looking value out again for each element of a loop that uses it.
    """
    return torch.stack(tensors).unbind()


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return (torch.mm if left.ndim == 2 else torch.bmm)(left, right)


def _is_large(matrix: Tensor) -> bool:
    return matrix.shape[-2:].numel() > _LARGE


def _loops_well(matrix: Tensor, dim: int) -> bool:
    """Whether a loop that sums `matrix` over `dim` finds its next element in the cache."""
    return matrix.stride(dim) == 1 or not _is_large(matrix)


def _product(left: Tensor, right: Tensor) -> Tensor | NotImplementedType:
    if not left.is_cpu or left.element_size() < 4:
        return NotImplemented
    rows, inner, columns = *left.shape[-2:], right.shape[-1]
    if inner <= _THIN:
        # The rows of a transposed weight are strided, and would keep the whole loop from being vectorised.
        lines = right.split(1, -2) if right.stride(-1) == 1 else computed_once(*right.split(1, -2))
        terms = [column * line for column, line in zip(left.split(1, -1), lines, strict=True)]
        return sum(terms[1:], terms[0])
    vectorises = columns == 1 or right.stride(-2) == 1 or left.stride(-2) == 1
    if columns <= _THIN and vectorises and _loops_well(left, -1):
        return torch.stack([(left * column.mT).sum(-1) for column in right.split(1, -1)], -1)
    if rows <= _THIN and _loops_well(right, -2):
        return torch.stack([(row.mT * right).sum(-2) for row in left.split(1, -2)], -2)
    if columns < min(rows, _NARROW) and _is_large(left):
        return _multiply(right.mT, left.mT).mT.contiguous()
    if rows == 1 and left.ndim == 3:  # Inductor would make a loop of it after all.
        return torch.stack([torch.mm(*pair) for pair in zip(left, right, strict=True)])
    if left.numel() * columns >= _HEAVY and left.dtype == torch.float32 and openblas.is_faster():
        if rows < columns and right.stride(-2) == 1:  # OpenBLAS is slow to read a large transposed weight.
            return openblas.product(right.mT, left.mT).mT.contiguous()
        return openblas.product(left, right)
    return NotImplemented


def _sum(values: Tensor, dims: list[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    # The gradient of a bias is a sum over rows, which is a product with a row of ones.
    over_rows = values.ndim in (2, 3) and dims == [values.ndim - 2]
    is_float32 = not dtype and values.dtype == torch.float32
    if not (over_rows and is_float32 and values.is_cpu) or _loops_well(values, -2):
        return NotImplemented
    total = _multiply(values.new_ones(*values.shape[:-2], 1, values.shape[-2]), values)
    return total if keepdim else total.squeeze(-2)


def _product_plus(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor | NotImplementedType:
    # BLAS would first copy the bias into every row. Added afterwards, it joins the activation.
    if scales or not left.is_cpu:
        return NotImplemented
    return _multiply(left, right) + bias


def _like(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # The C++ wrapper calls `rand` and `randn` directly, but returns to Python for their `_like`.
    def drawn(like: Tensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        return draw(like.shape, dtype=dtype or like.dtype, device=device or like.device)

    return drawn


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _product,
    aten.bmm.default: _product,
    aten.addmm.default: _product_plus,
    aten.baddbmm.default: _product_plus,
    aten.sum.dim_IntList: _sum,
    aten.randn_like.default: _like(torch.randn),
    aten.rand_like.default: _like(torch.rand),
}
