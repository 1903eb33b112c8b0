"""Each rewrite gives the values of the operation that it replaces, in every shape that it tells apart."""

import functools
import itertools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lightning_rl.compiler import openblas
from lightning_rl.compiler.graph import Graph
from lightning_rl.compiler.rewrites import REWRITES
from tests.helpers import digest, fit, tiny, weights


def layouts(*shape):
    return torch.randn(shape), torch.randn(shape).mT.contiguous().mT


def rewritten(operation, *tensors):
    """Check the traced form against float64, and say whether it is more than the one operation."""
    trace = make_fx(lambda *given: operation(*given), REWRITES)(*tensors)
    exact = operation(*[tensor.double() for tensor in tensors])
    torch.testing.assert_close(trace(*tensors), exact.float(), atol=1e-4, rtol=1e-4)
    return sum(node.op == "call_function" for node in trace.graph.nodes) > 1


@pytest.mark.parametrize("by_openblas", [False, True])
@pytest.mark.parametrize(("product", "copies"), [(torch.mm, []), (torch.bmm, [2])])
def test_products(product, copies, by_openblas, monkeypatch):
    monkeypatch.setattr(openblas, "is_faster", lambda: by_openblas)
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


@pytest.mark.parametrize("copies", [[], [2]])
def test_openblas_takes_every_layout(copies):
    odd = torch.randn(*copies, 7, 18)[..., ::2], torch.randn(9).expand(*copies, 7, 9)
    for left, right in itertools.product([*layouts(*copies, 7, 9), *odd], layouts(*copies, 9, 5)):
        torch.testing.assert_close(openblas.product(left, right), (left.double() @ right.double()).float())
    huge = torch.full((8, 8), 1e30)
    assert openblas.product(huge, huge).isinf().all()  # And without a warning.


@pytest.fixture
def openblas_calls(monkeypatch):
    """Switches OpenBLAS on, and gains an item for each product that it computes."""
    calls, matmul = [], openblas.np.matmul
    monkeypatch.setattr(openblas, "is_faster", lambda: True)  # Any CPU can run it.
    monkeypatch.setattr(openblas.np, "matmul", lambda *given, out: calls.append(matmul(*given, out=out)))
    return calls


def test_a_compiled_gradient_can_go_through_openblas(openblas_calls):
    weight, x = torch.randn(2, 192, 160, requires_grad=True), torch.randn(2, 144, 192) / 14

    def gradient(given):
        loss = torch.bmm(given["x"], weight).sin().sum()
        return {"gradient": torch.autograd.grad(loss, weight)[0]}

    compiled = Graph(gradient)({"x": x})["gradient"]
    exact = x.double().mT @ (x.double() @ weight.double()).cos()
    torch.testing.assert_close(compiled, exact.float(), atol=1e-4, rtol=1e-4)
    assert len(openblas_calls) == 2


ZEN_3 = {"sse4a"}
ZEN_4 = ZEN_3 | {"avx512_f"}
ZEN_5 = ZEN_4 | {"avx_vnni"}


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="This torch has no MKL.")
@pytest.mark.parametrize("flags", [ZEN_3, ZEN_4, ZEN_5, ZEN_5 - {"sse4a"}])
@pytest.mark.parametrize("threads", [1, 2])
def test_only_one_thread_of_zen_5_leaves_mkl(flags, threads, monkeypatch):
    known = {name: name in flags for name in torch.cpu.get_capabilities()}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: known)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert openblas.is_faster() == (flags == ZEN_5 and threads == 1)


@pytest.mark.slow
def test_a_run_through_openblas_follows_an_eager_one_and_resumes_exactly(openblas_calls):
    # SAC has both kinds of product: plain ones in its actor, and batched ones in its critics.
    def run(compile, ckpt_path=None, **limit):
        # Adam would turn the rounding error of a gradient near zero into a whole step.
        agent, env, sizes = tiny("SAC", compile=compile, hidden=[256, 256], optimizer="SGD", lr=1e-2)
        _, trainer = fit(agent, env, 96, ckpt_path, limit, **sizes | {"batch_size": 64})
        trainer.save_checkpoint("last.ckpt")
        return agent

    whole = run(True)
    assert openblas_calls
    torch.testing.assert_close(weights(whole), weights(run(False)), atol=1e-5, rtol=0)
    run(True, max_steps=16)
    assert digest(run(True, "last.ckpt")) == digest(whole)
