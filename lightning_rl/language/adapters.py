"""LoRA adapters through peft, in an actor whose state is theirs alone."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from lightning_rl.errors import ConfigError, require
from lightning_rl.networks.modes import keep_in_eval


def with_adapters(model: Any, rank: int, modules: Sequence[str] | None, revision: str | None) -> Any:
    """A `PeftModel` around a causal model, which is frozen."""
    peft, layers = require("peft", "language", "lora"), dict(model.named_modules())
    for wanted in modules or ():
        if not any(f".{name}".endswith(f".{wanted}") for name in layers):  # peft would pass over it.
            raise ConfigError(f"lora_modules: {type(model).__name__} has no layer called {wanted}.")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(modules) if modules else "all-linear",
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in layers.values()),
    )
    try:
        return keep_in_eval(peft.get_peft_model(model, config, revision=revision))
    except ValueError as error:
        raise ConfigError(f"lora_modules: {' '.join(str(error).split())[:300]}") from error


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Run without the adapters. peft's own way would also change which parameters require a gradient."""
    layers: list[Any] = [layer for layer in model.modules() if hasattr(type(layer), "set_scale")]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def leave_base_unsaved(actor: nn.Module) -> None:
    """Keep the frozen weights of the actor's `model` out of its `state_dict`, and expect none in one."""
    actor.register_state_dict_post_hook(_drop_base)
    actor.register_load_state_dict_pre_hook(_add_base)


def _base(actor: Any, prefix: str) -> dict[str, Tensor]:
    weights = actor.model.state_dict(prefix=f"{prefix}model.") if hasattr(actor, "model") else {}
    return {key: weight for key, weight in weights.items() if ".lora_" not in key}


def _drop_base(actor: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in _base(actor, prefix):
        del state[key]


def _add_base(actor: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.update(_base(actor, prefix))
