"""Each rewrite gives the values of the operation that it replaces, in every shape that it tells apart."""

import functools
import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl.update.rewrites import REWRITES


def layouts(*shape):
    return torch.randn(shape), torch.randn(shape).mT.contiguous().mT


def rewritten(operation, *tensors):
    """Check the traced form against float64, and say whether it is more than the one operation."""
    trace = make_fx(lambda *given: operation(*given), REWRITES)(*tensors)
    exact = operation(*[tensor.double() for tensor in tensors])
    torch.testing.assert_close(trace(*tensors), exact.float(), atol=1e-4, rtol=1e-4)
    return sum(node.op == "call_function" for node in trace.graph.nodes) > 1


@pytest.mark.parametrize(("product", "copies"), [(torch.mm, []), (torch.bmm, [2])])
def test_products(product, copies):
    changed = {
        rewritten(product, left, right)
        for rows, inner, columns in itertools.product([1, 3, 6, 140], [2, 150], [1, 3, 6, 160])
        for left in layouts(*copies, rows, inner)
        for right in layouts(*copies, inner, columns)
    }
    assert changed == {False, True}


@pytest.mark.parametrize("shape", [(140, 150), (2, 140, 150)])
def test_sums(shape):
    changed = {
        rewritten(functools.partial(torch.sum, dim=dim, keepdim=keepdim), values)
        for dim, keepdim, values in itertools.product([0, 1, -1, (0, 1)], [False, True], layouts(*shape))
    }
    assert changed == {False, True}
