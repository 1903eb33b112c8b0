"""One objective's part of an update, as a list of stages."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_rl.compiler.rewrites import computed_once
from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core import private_torch, shards
from lightning_rl.core.fields import Fields, to_tensordict
from lightning_rl.errors import ConfigError, shape_error
from lightning_rl.specs import Key
from lightning_rl.update.backend import GradientBackend
from lightning_rl.update.matching import Share
from lightning_rl.update.microbatches import Microbatches
from lightning_rl.update.objective import Loss, Objective
from lightning_rl.update.scaling import LossScale
from lightning_rl.update.sharded import ShardedBackend

# Stages hand on one dictionary: the minibatch, and their own results under this prefix.
WORK = "_update"
TD_ERROR: Key = (WORK, "td_error")
HALT: Key = (WORK, "halt")
_SKIP: Key = (WORK, "skip")
_PLAIN = contextlib.nullcontext()


class Stage(NamedTuple):
    """A function that changes the dictionary in place, and whether a graph can hold it."""

    run: Callable[[Fields], None]
    traceable: bool = True


class Hooks(Protocol):
    """The user's code around a backward pass and an optimizer step. It finds gradients in `.grad`.

    Attributes:
        needs_backward: Whether gradients must come from `backward`, which no graph can hold.
    """

    needs_backward: bool

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """The gradients of `parameters`. No `.grad` is left filled."""

    def after_backward(self) -> None:
        """Gradients are averaged over ranks, and under float16 still scaled."""

    def before_step(self, optimizer: Optimizer) -> None:
        """Gradients are unscaled, and not yet clipped."""

    def step(self, optimizer: Optimizer, loss: Tensor, fast: Callable[[], None] | None) -> None:
        """Step the optimizer. `fast` does the same as the backend's `step`, if nothing has changed."""

    def zero_grad(self, optimizer: Optimizer) -> None:
        """Gradients are to be cleared."""


@dataclasses.dataclass
class UpdateContext:
    """What all objectives of an agent have in common.

    Attributes:
        prepare: Turns a raw minibatch into what a loss reads.
        autocast: The context in which a loss runs.
        max_grad_norm: The limit of the gradient's norm, for objectives without their own.
        backend: Takes gradients and steps. It has the job's ranks.
        scale: The loss scale, under float16.
        hooks: The user's hooks, if there are any.
        microbatches: Divides each minibatch, if it takes several passes.
    """

    prepare: Callable[[TensorDict], TensorDict]
    autocast: Callable[[], AbstractContextManager[object]]
    max_grad_norm: float | None
    backend: GradientBackend
    scale: LossScale | None
    hooks: Hooks | None = None
    microbatches: Microbatches | None = None


class ObjectiveStep:
    """Loss, gradient, all-reduce, clipping and optimizer step for one objective.

    Attributes:
        key: Where the stages leave the metrics, as one vector.
        names: The names of that vector's elements: `loss` first and `grad_norm` last.
    """

    def __init__(self, objective: Objective, shares: Sequence[Share], context: UpdateContext) -> None:
        self.objective, self.shares, self.context = objective, shares, context
        stepped = {parameter for share in shares for parameter in share.parameters}
        self.parameters = [parameter for parameter in objective.parameters() if parameter in stepped]
        self.key: Key = (WORK, "metrics", objective.name)
        self.names: list[str] = []
        self._sharded = context.backend if isinstance(context.backend, ShardedBackend) else None
        self._is_checked = False
        self._keys: list[Key] = [(WORK, "gradient", str(i)) for i in range(len(self.parameters))]
        key_of: dict[Tensor, Key] = dict(zip(self.parameters, self._keys, strict=True))
        self._adams = [(a, [key_of[p] for p in a.parameters]) for share in shares for a in share.adams]
        #: The gradients that are clipped together, and their limit.
        self._clipped: list[tuple[list[Key], float | None]] = []
        for part in objective.divided():
            limit = context.max_grad_norm if part.max_grad_norm is None else part.max_grad_norm
            if keys := [key_of[parameter] for parameter in part.parameters() if parameter in key_of]:
                self._clipped.append((keys, limit or None))

    def stages(self, *, tracing: bool) -> list[Stage]:
        """The stages in order. `tracing` chooses the forms that a compiler can read."""
        after = [Stage(self._after_step)] if self.objective.after_step else []
        return [*self._until_step(tracing=tracing), *after]

    def _after_step(self, _: Fields) -> None:
        assert self.objective.after_step
        Accesses.enter(self.objective.after_step)
        self.objective.after_step()

    def _until_step(self, *, tracing: bool) -> list[Stage]:
        hooks = self.context.hooks if self.parameters else None
        backend = self.context.backend
        is_own = backend.replaces("backward") or self.context.microbatches
        stages = [Stage(self._differentiate, not (is_own or (hooks and hooks.needs_backward)))]
        if backend.replaces("reduce") and self.parameters:
            stages.append(Stage(self._reduce, False))
        elif backend.ranks.size > 1:
            stages.append(Stage(self._average, False))
        if hooks:
            return [*stages, self._on_grad(functools.partial(self._step_with_hooks, hooks))]
        if self.context.scale and self.parameters:
            stages.append(Stage(self._unscale))
        is_traced = tracing and not backend.replaces("norm")
        stages.append(Stage(functools.partial(self._clip, eager=not is_traced), is_traced))
        if all(share.adams for share in self.shares):
            return [*stages, Stage(functools.partial(self._step_adams, eager=not tracing))]
        return [*stages, self._on_grad(self._step)]

    def _on_grad(self, run: Callable[[Fields], None]) -> Stage:
        """A stage in which other code reads `.grad`, and may join sharded gradients with whole ones."""
        return Stage(implicit_replication()(run) if self._sharded else run, False)

    def _take(self, work: Fields) -> list[Tensor]:
        return [work.pop(key) for key in self._keys]

    def _given(self, stage: str, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        if (backend := self.context.backend).replaces(stage):
            given = [isinstance(g, Tensor) and (g.shape, g.dtype) for g in gradients or ()]
            if given != [(parameter.shape, parameter.dtype) for parameter in self.parameters]:
                raise ConfigError(
                    f"gradient_backend: {type(backend).__name__}.{stage} must return a list with a gradient "
                    "for each parameter, of that parameter's shape and dtype."
                )
        return gradients

    def forward(self, rows: Fields, *, is_last: bool = True) -> Loss:
        """The loss of some raw rows."""
        context, batch = self.context, to_tensordict(rows)
        Accesses.enter(self.objective.loss)

        def compute() -> Loss:
            with context.autocast():
                return self.objective.loss(context.prepare(batch))

        return self._checked(self._sharded.forward(compute, is_last=is_last) if self._sharded else compute())

    def backward(self, loss: Tensor) -> Sequence[Tensor]:
        """This rank's gradients."""
        context = self.context
        scaled = loss * context.scale.value if context.scale else loss
        if not self.parameters:  # All are frozen, but the metrics and TD errors still count.
            return ()
        if context.hooks and context.hooks.needs_backward:
            return self._given("backward", context.hooks.backward(scaled, self.parameters))
        return self._given("backward", context.backend.backward(scaled, self.parameters))

    def _differentiate(self, work: Fields) -> None:
        rows = {key: value for key, value in work.items() if key[0] != WORK}
        with torch.enable_grad(), self._sharded.only(self.parameters) if self._sharded else _PLAIN:
            if microbatches := self.context.microbatches:
                self._check_once(microbatches, rows)
                loss, metrics, gradients = microbatches.accumulate(rows, self)
            else:
                loss, metrics = self.forward(rows)
                gradients = self.backward(loss)
        work.update(zip(self._keys, gradients, strict=True))
        if "td_error" in metrics:
            work[TD_ERROR] = metrics["td_error"].detach()
        self.names = ["loss", *metrics, "grad_norm"]
        values = (value if value.is_floating_point() else value.float() for value in metrics.values())
        work[self.key] = torch.stack([loss, *(v.mean() if v.ndim else v for v in values)])

    def _check_once(self, microbatches: Microbatches, rows: Fields) -> None:
        if self.parameters and not self._is_checked:
            exact = dataclasses.replace(self.context, autocast=contextlib.nullcontext, scale=None, hooks=None)
            unwatched = ObjectiveStep(self.objective, self.shares, exact)
            microbatches.check(rows, unwatched, exact.backend, self.objective.name)
            self._is_checked = True

    def _checked(self, result: Loss) -> Loss:
        rule = f"The loss of objective {self.objective.name!r} must return a scalar tensor"
        loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
        if isinstance(loss, Tensor) and loss.ndim:
            raise shape_error(f"{rule}, such as a weighted_mean", loss=loss)
        needs_gradient = self.parameters and torch.is_grad_enabled()
        if not isinstance(loss, Tensor) or metrics is None or (needs_gradient and not loss.requires_grad):
            raise ConfigError(f"{rule} that depends on its parameters, and a dictionary of metrics.")
        return loss, metrics

    def _average(self, work: Fields) -> None:
        # The metrics ride along, so that every rank logs, stops and fails alike.
        keys = [*self._keys, self.key]
        if self._sharded:  # The backward pass has reduced the shards.
            keys = [key for key in keys if not shards.is_sharded(work[key])]
        work.update(zip(keys, self.context.backend.ranks.average([work[key] for key in keys]), strict=True))

    def _reduce(self, work: Fields) -> None:
        gradients = self._given("reduce", self.context.backend.reduce(self._take(work)))
        work.update(zip(self._keys, gradients, strict=True))
        self.context.backend.ranks.average_(work[self.key])

    def _unscale(self, work: Fields) -> None:
        assert self.context.scale
        gradients = private_torch.foreach_div(self._take(work), self.context.scale.value)
        work.update(zip(self._keys, gradients, strict=True))

    def _clip(self, work: Fields, *, eager: bool) -> None:
        scale, until = self.context.scale, self.objective.until
        norms = [self._clip_together(work, keys, limit, eager=eager) for keys, limit in self._clipped]
        if not norms:
            norm, scale = work[self.key].new_zeros(()), None
        else:
            norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
        if scale:
            work[_SKIP] = overflow = ~norm.isfinite() | work.get(_SKIP, False)
            scale.update(overflow)
            norm = norm.masked_fill(overflow, 0)
        work[self.key] = metrics = torch.cat([work[self.key], norm[None]])
        if until:
            halt = until(dict(zip(self.names, metrics.unbind(), strict=True)))
            work[HALT] = halt | work.get(HALT, False)
            work[_SKIP] = halt | work.get(_SKIP, False)

    def _clip_together(self, work: Fields, keys: list[Key], limit: float | None, *, eager: bool) -> Tensor:
        gradients = [work[key] for key in keys]
        if eager:
            if not isinstance(norm := self.context.backend.norm(gradients), Tensor) or norm.ndim:
                raise ConfigError(f"gradient_backend: norm must return a scalar tensor, got {norm!r}.")
        else:  # The compiler can fuse this form.
            norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        # On the CPU, reading the norm is free, and most gradients need no clipping.
        if limit is not None and not (eager and norm.is_cpu and norm.item() <= limit):
            factor, norm = computed_once((limit / (norm + 1e-6)).clamp(max=1), norm)
            if self._sharded:  # They are large, and each is in memory of its own.
                private_torch.foreach_mul_(list(map(shards.local, gradients)), factor)
            else:
                work.update(zip(keys, private_torch.foreach_mul(gradients, factor), strict=True))
        return norm

    def _step_adams(self, work: Fields, *, eager: bool) -> None:
        skip = work.pop(_SKIP, None)
        for adam, keys in self._adams:
            (adam.eager if eager else adam.traceable)([work.pop(key) for key in keys], skip)

    def _step(self, work: Fields) -> None:
        # No other objective's parameters have a `.grad`, so an optimizer that holds them passes them by.
        self._fill_grad(work)
        skip = bool(work.pop(_SKIP, False))
        for share in self.shares:
            if not skip:
                self.context.backend.step(share.optimizer)
            share.optimizer.zero_grad()

    def _fill_grad(self, work: Fields) -> None:
        for parameter, gradient in zip(self.parameters, self._take(work), strict=True):
            # Autograd may give one tensor for two parameters, or one number expanded to a shape.
            is_own = shards.is_sharded(gradient)
            parameter.grad = gradient if is_own else torch.empty_like(parameter).copy_(gradient)

    def _read_grad(self, work: Fields) -> list[Tensor]:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        work.update(zip(self._keys, gradients, strict=True))
        return gradients

    def _step_with_hooks(self, hooks: Hooks, work: Fields) -> None:
        self._fill_grad(work)
        hooks.after_backward()
        if scale := self.context.scale:
            private_torch.foreach_div_(gradients := self._read_grad(work), scale.value)
            work[_SKIP] = ~self.context.backend.norm(gradients).isfinite()  # A hook's clamp would hide it.
        for share in self.shares:
            hooks.before_step(share.optimizer)
        self._read_grad(work)
        if self.context.backend.ranks.size > 1:  # Edits may differ between ranks, as noise does.
            self._average(work)
        self._clip(work, eager=True)
        for parameter, gradient in zip(self.parameters, self._take(work), strict=True):
            if parameter.grad is not None and parameter.grad is not gradient:
                parameter.grad.copy_(gradient)
        skip = bool(work.pop(_SKIP, False))
        for share in self.shares:
            if not skip:
                complete = share.adams and all(p.grad is not None for p in share.parameters)
                fast = functools.partial(_step_from_grad, share) if complete else None
                hooks.step(share.optimizer, work[self.key][0], fast)
            hooks.zero_grad(share.optimizer)


def _step_from_grad(share: Share) -> None:
    for adam in share.adams:
        adam.eager([parameter.grad for parameter in adam.parameters], None)  # type: ignore[misc]
