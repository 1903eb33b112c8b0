"""The private names of torch and tensordict that we use. Tests compare each use with a public way."""

import operator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["TorchDispatchMode", "fake_tensor", "tree_leaves", "tree_map"]

# Each acts on a list of tensors in one call.
foreach_copy_, foreach_lerp_, foreach_norm = torch._foreach_copy_, torch._foreach_lerp_, torch._foreach_norm
foreach_div, foreach_div_, foreach_mul = torch._foreach_div, torch._foreach_div_, torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
#: Builds a TensorDict without checking its shapes.
unchecked_tensordict = TensorDict._new_unsafe
#: The tables of a tensor's hooks, or None for each that it never had.
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
#: How often a tensor has been changed in place.
version = operator.attrgetter("_version")
#: The tables of a module's own parameters and children.
members = operator.attrgetter("_parameters", "_modules")
#: The attributes of a module in which its `__getattr__` looks.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def run_layers(layers: nn.Module, x: Tensor) -> Tensor:
    """Apply layers in turn. Calling a module costs as much as a small layer, and serves its hooks."""
    layer: Any
    for layer in layers._modules.values():
        x = layer(x) if layer._forward_hooks or layer._forward_pre_hooks else layer.forward(x)
    return x


def is_view(tensor: Tensor) -> bool:
    """Whether autograd knows it as a view of another tensor."""
    return tensor._is_view()


def step_hooks(optimizer: Optimizer) -> list[Any]:
    """The tables of hooks that torch calls around this optimizer's `step`."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def has_own_step(optimizer: Optimizer) -> bool:
    """Whether its `step` was replaced. A scheduler wraps that, but only to note that it was called."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")


def mark_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that `step` was never called, which the fast Adam step does not do."""
    optimizer._opt_called = True


def is_mutating(operation: torch._ops.OpOverload) -> bool:
    """Whether an ATen operation writes to one of its arguments."""
    return bool(operation._schema.is_mutable)


def compile_graph(module: torch.fx.GraphModule, arguments: list[Any], options: dict[str, Any]) -> Any:
    """Give a graph to Inductor. Unlike `_inductor.compile`, this uses the caches that outlast the process."""
    from torch import _inductor

    patches = {"config_patches": options}
    return _inductor.standalone_compile(
        module, arguments, dynamic_shapes="from_example_inputs", options=patches
    )
