"""Matrix products by NumPy's OpenBLAS, for the CPUs on which torch's MKL is slow."""

import numpy as np
import torch
from torch import Tensor


def is_faster() -> bool:
    """Whether this is one thread of an AMD CPU from Zen 5 on, where MKL uses half of each vector unit.

    The CPU's flags decide, and not a timing, so that every run on a machine gives the same bits.
    With several threads, the two libraries' pools would compete for the cores.
    """
    flags = torch.cpu.get_capabilities()
    # Only AMD has SSE4a. Zen 4 lacks AVX-VNNI, and takes two steps for an AVX-512 instruction.
    is_zen_5 = all(flags.get(name) for name in ("sse4a", "avx512_f", "avx_vnni"))
    return is_zen_5 and torch.backends.mkl.is_available() and torch.get_num_threads() == 1


def _empty(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[-1])


def _array(matrix: Tensor) -> np.ndarray:
    # Before version 2.3, NumPy multiplies other layouts in a plain loop.
    is_dense = min(matrix.stride()[-2:]) == 1
    return (matrix if is_dense else matrix.contiguous()).numpy(force=True)


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    result = _empty(left, right)
    with np.errstate(all="ignore"):  # As in torch. The loss's check reports an overflow.
        np.matmul(_array(left), _array(right), out=result.numpy())
    return result


# `torch.library.custom_op` would wrap each call in checks that cost more than a small product.
_library = torch.library.Library("lightning_rl", "FRAGMENT")
_library.define("product(Tensor left, Tensor right) -> Tensor")
_library.impl("product", _multiply, "CPU")
torch.library.register_fake("lightning_rl::product", _empty, lib=_library)

#: `mm` or `bmm` without a gradient, as an operation that a compiled graph can call.
product = torch.ops.lightning_rl.product.default
