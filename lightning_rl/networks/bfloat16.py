"""Holding frozen weights in bfloat16, in networks that are called with and without autocast."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.core.private_torch import tree_map
from lightning_rl.errors import ConfigError
from lightning_rl.networks.target import Target


def narrow_frozen(agent: nn.Module) -> bool:
    """Convert the frozen weights that autocast would round anyway, and embeddings. Says if there are any.

    Norms stay as they are, and so does a target's copy of any weight that is trained.
    """
    targets = [module for module in agent.modules() if isinstance(module, Target)]
    copies = dict(pair for target in targets for pair in target.pairs()[0])
    chosen: set[Tensor] = set()
    for part in agent.modules():
        own = {n: p for n, p in part.named_parameters(recurse=False) if not (p.requires_grad or p in copies)}
        weight = own.get("weight")
        is_matrix = weight is not None and weight.ndim > 1 and weight.is_floating_point()
        if is_matrix and not isinstance(part, nn.LayerNorm | nn.RMSNorm):
            chosen.update(own[name] for name in ("weight", "bias") if name in own)
    chosen |= {own for own, source in copies.items() if source in chosen}
    for parameter in chosen:
        if parameter.dtype != torch.bfloat16:
            parameter.data = parameter.data.bfloat16()
    converted = {layer for layer in agent.modules() if not chosen.isdisjoint(layer.parameters(recurse=False))}
    for module in agent.modules():
        # A wholly frozen module may read the weights of its layers without calling them.
        is_whole = module is not agent and not any(p.requires_grad for p in module.parameters())
        layer = next((m for m in (module.modules() if is_whole else [module]) if m in converted), None)
        if layer is not None and not _is_wrapped(module):
            forward = functools.partial(_autocast, module.forward, layer, isinstance(module, nn.Embedding))
            vars(module)["forward"] = functools.update_wrapper(forward, module.forward, (), ())
    return bool(chosen)


def check_none_trained(agent: nn.Module) -> None:
    """Refuse to train a weight that `narrow_frozen` has converted."""
    for path, layer in agent.named_modules():
        own = layer.parameters(recurse=False) if _is_wrapped(layer) else ()
        if any(parameter.requires_grad and parameter.dtype == torch.bfloat16 for parameter in own):
            raise ConfigError(
                f"trainer.precision: bf16-true holds {path} in bfloat16, which would lose small updates, so "
                "it cannot be unfrozen. Use bf16-mixed."
            )


def _is_wrapped(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _autocast


def _autocast(
    forward: Callable[..., Any], layer: nn.Module, looks_up: bool, /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward` under autocast, and give its results the type that float32 weights would."""
    weight = min(layer.parameters(recurse=False), key=Tensor.element_size)
    device = weight.device.type
    if weight.dtype != torch.bfloat16 or (torch.is_autocast_enabled(device) and not looks_up):
        return forward(*args, **kwargs)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        outputs = forward(*args, **kwargs)
    return tree_map(lambda x: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x, outputs)
