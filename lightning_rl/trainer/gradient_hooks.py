"""Lightning's backward and optimizer hooks, called as under automatic optimization."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.compiler.graph import Graph
from lightning_rl.core import private_torch, shards
from lightning_rl.core.names import overrides
from lightning_rl.errors import ConfigError
from lightning_rl.trainer import private_lightning
from lightning_rl.update.backend import GradientBackend, take_gradients
from lightning_rl.update.sharded import ShardedBackend

_SHARED = ("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad")
_MODULES = ("backward", "configure_gradient_clipping", "optimizer_step", "optimizer_zero_grad")


class LightningHooks:
    """See `update.step.Hooks`. It is true if there is anything to call.

    Args:
        agent: An agent that is being fitted.
        backend: Does what the agent's own hooks do not replace.
        undisturbed: Whether the optimizers are still as the fast Adam step knows them.
    """

    def __init__(
        self, agent: LightningModule, backend: GradientBackend, undisturbed: Callable[[], bool]
    ) -> None:
        self._agent, self._backend, self._undisturbed = agent, backend, undisturbed
        trainer: Any = agent.trainer
        self._trainer = trainer
        self._own = {name for name in _SHARED + _MODULES if overrides(agent, LightningModule, name)}
        for hook, stage in (("backward", "backward"), ("optimizer_step", "step")):
            if hook in self._own and backend.replaces(stage) and not isinstance(backend, ShardedBackend):
                raise ConfigError(
                    f"gradient_backend: {type(backend).__name__} has its own {stage}, and "
                    f"{type(agent).__name__} overrides {hook}. Keep only one."
                )
        callbacks = trainer.callbacks
        self._theirs = {name for name in _SHARED if any(overrides(c, Callback, name) for c in callbacks)}
        self.needs_backward = not {"backward", "on_before_backward"}.isdisjoint(self._own | self._theirs)
        for name, parameter in agent.named_parameters():
            if shards.is_sharded(parameter) and private_torch.gradient_hooks(parameter)[0]:
                raise ConfigError(
                    f"{name} has a hook from register_hook, which FSDP never calls for a sharded parameter. "
                    "Change its .grad in on_after_backward."
                )
        self.needs_backward |= any(any(private_torch.gradient_hooks(p)) for p in agent.parameters())

    def __bool__(self) -> bool:
        return bool(self._own or self._theirs or self.needs_backward)

    def _call(self, name: str, *args: Any) -> None:
        if name in self._theirs:
            private_lightning.call_callbacks(self._trainer, name, *args)
        if name in self._own:
            private_lightning.call_module(self._trainer, name, *args)
        Graph.recheck()

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        self._call("on_before_backward", loss)
        if "backward" not in self._own:
            if self._backend.replaces("backward"):
                return self._backend.backward(loss, parameters)
            loss.backward(inputs=list(parameters))
            return take_gradients(parameters)
        self._call("backward", loss)
        gradients = take_gradients(parameters)
        self._agent.zero_grad()  # It may have reached the parameters of other objectives.
        return gradients

    def after_backward(self) -> None:
        self._call("on_after_backward")

    def before_step(self, optimizer: Optimizer) -> None:
        self._call("on_before_optimizer_step", optimizer)
        self._call("configure_gradient_clipping", optimizer, None, None)

    def step(self, optimizer: Optimizer, loss: Tensor, fast: Callable[[], None] | None) -> None:
        if "optimizer_step" in self._own:
            self._call("optimizer_step", *self._position(), optimizer, _once(loss))
        elif fast and self._undisturbed():
            fast()
        else:
            self._backend.step(optimizer)

    def zero_grad(self, optimizer: Optimizer) -> None:
        self._call("on_before_zero_grad", optimizer)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if "optimizer_zero_grad" in self._own:
            self._call("optimizer_zero_grad", *self._position(), optimizer)
            if any(p.grad is not None and shards.local(p.grad).any() for p in parameters):
                raise ConfigError(
                    "optimizer_zero_grad left gradients in place, but they cannot accumulate over updates. "
                    "Clear them, and raise batch_size with a microbatch_size instead."
                )
        for parameter in parameters:
            parameter.grad = None

    def _position(self) -> tuple[int, int]:
        return self._trainer.current_epoch, self._trainer.fit_loop.batch_idx


def _once(loss: Tensor) -> Callable[[], Tensor]:
    """The closure of `optimizer_step`, whose work is done already."""
    left = [loss]

    def closure() -> Tensor:
        if not left:
            raise ConfigError("optimizer_step may call its closure only once: a loss is not computed again.")
        return left.pop()

    return closure
