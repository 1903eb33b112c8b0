"""Building networks on a rank that gets its weights from another, without the memory for them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

_LARGE = 1 << 16


class _Scratch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._largest: dict[torch.dtype, Tensor] = {}
        self._addresses: set[int] = set()

    def share(self, _: nn.Module, __: str, parameter: nn.Parameter) -> None:
        if parameter.is_cpu and not nn.parameter.is_lazy(parameter) and (size := parameter.numel()) >= _LARGE:
            if len(self._largest.get(parameter.dtype, ())) < size:
                self._largest[parameter.dtype] = scratch = torch.zeros(size, dtype=parameter.dtype)
                self._addresses.add(scratch.data_ptr())
            parameter.data = self._largest[parameter.dtype][:size].view(parameter.shape)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # A deep copy, as for a target network, clones each parameter.
        if func is Tensor.clone and args[0].data_ptr() in self._addresses:
            return args[0].detach()
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Large parameters that are made here all share one piece of memory, so their values mean nothing.

    Unlike on the meta device, any code can initialise, copy and try out its layers as it always does.
    """
    with _Scratch() as scratch, register_module_parameter_registration_hook(scratch.share):
        yield
