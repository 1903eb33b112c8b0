"""Adam's step on a `torch.optim.Adam`'s own state, without its Python overhead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.compiler.rewrites import computed_once
from lightning_rl.core import private_torch, shards

#: Before torch 2.13, the fused kernel of these devices steps even when it is told to skip.
UNFUSED_DEVICES = {"mps"}


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Whether `AdamStep` computes the same step as this optimizer would, and calls all that it would."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    is_watched = private_torch.has_own_step(optimizer) or any(private_torch.step_hooks(optimizer))
    return not is_watched and not any(
        group["amsgrad"] or group["maximize"] for group in optimizer.param_groups
    )


class AdamStep:
    """Steps in place, as one fused call or as tensor maths that a compiler can fuse further.

    The moments stay in `optimizer.state`, so Lightning saves them and `optimizer.step` can take over.

    Args:
        optimizer: An optimizer for which `is_plain_adam` holds.
        group: One of its parameter groups.
        parameters: Contiguous parameters of that group, which have all taken equally many steps.
    """

    def __init__(self, optimizer: Optimizer, group: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        self.group, self.parameters, self.state = group, list(parameters), optimizer.state
        like, states = parameters[0], [optimizer.state[p] for p in parameters]
        taken = float(states[0].get("step", 0))
        self._steps = torch.full((len(states),), taken, dtype=torch.float32, device=like.device)
        self._each_step = list(self._steps.unbind())
        for parameter, state, step in zip(parameters, states, self._each_step, strict=True):
            state["step"] = step
            for moment in ("exp_avg", "exp_avg_sq"):
                state[moment] = state[moment].contiguous() if moment in state else torch.zeros_like(parameter)
        self._means = [state["exp_avg"] for state in states]
        self._squares = [state["exp_avg_sq"] for state in states]
        # A compiled graph reads the group's numbers from this tensor, so they move without recompilation.
        self._numbers = shards.local(like).new_zeros(8)
        self._is_sharded = any(map(shards.is_sharded, parameters))
        self._lr = self._numbers[0]
        self._settings: tuple[float, ...] = ()
        self._form = self.form()
        self.eager = self.traceable if like.device.type in UNFUSED_DEVICES else self._fused
        self.refresh()

    def form(self) -> tuple[bool, ...]:
        """The group's settings that decide which maths a step is."""
        group = self.group
        return (
            bool(group["weight_decay"]),
            group["decoupled_weight_decay"],
            group["amsgrad"],
            group["maximize"],
        )

    def refresh(self) -> bool:
        """Take up the group's present numbers. Returns false if it needs a new `AdamStep` instead."""
        group = self.group
        settings = (*map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])),)
        if settings != self._settings:
            lr, beta1, beta2, eps, decay = self._settings = settings
            numbers = [lr, beta1, 1 - beta1, beta2, 1 - beta2, math.log(max(beta2, 1e-30)), eps, decay]
            self._numbers.copy_(torch.tensor(numbers, dtype=self._numbers.dtype, device="cpu"))
        return self.form() == self._form

    def zero_tiny_moments(self) -> None:
        """Keep the moments of weights without a gradient, as of a dead ReLU, from becoming subnormal.

        They would stay so for good, and Intel's CPUs take many times as long over such numbers.
        """
        for moments, least in ((self._means, 1e-30), (self._squares, 1e-37)):
            for moment in map(shards.local, moments):
                if moment.is_cpu and moment.dtype == torch.float32:
                    torch.hardshrink(moment, least, out=moment)

    def _fused(self, gradients: list[Tensor], skip: Tensor | None) -> None:
        self._steps += 1 if skip is None else ~skip
        _, beta1, beta2, eps, decay = self._settings
        lists = self.parameters, gradients, self._means, self._squares
        if self._is_sharded:  # Adam treats each number by itself.
            lists = tuple(list(map(shards.local, tensors)) for tensors in lists)  # type: ignore[assignment]
        parameters, gradients, means, squares = lists
        # The kernel walks memory, so each gradient must be laid out like its parameter.
        gradients = [gradient.contiguous() for gradient in gradients]
        kernel = private_torch.fused_adamw_ if self._form[1] else private_torch.fused_adam_
        kernel(
            parameters,
            gradients,
            means,
            squares,
            [],
            self._each_step,
            lr=self._lr.float() if self._lr.is_cuda else self._lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
            found_inf=None if skip is None else skip.float(),
        )

    def traceable(self, gradients: list[Tensor], skip: Tensor | None) -> None:
        """Step, unless the boolean `skip` is true. `eager` does the same, faster where nothing compiles."""
        lr, beta1, rest1, beta2, rest2, log_beta2, eps, decay = self._numbers.unbind()
        decays, decoupled = self._form[:2]
        step = (self._steps[0] + 1).to(lr.dtype)
        rate = lr / (1 - beta1**step)
        # expm1 keeps the digits that 1 - 0.999 ** step loses in float32.
        correction = (-torch.expm1(step * log_beta2)).rsqrt()
        rate, correction = computed_once(rate, correction)
        changes = [(self._steps, self._steps + 1)]
        for p, g, m, v in zip(self.parameters, gradients, self._means, self._squares, strict=True):
            decayed = p * (1 - lr * decay) if decays and decoupled else p
            if decays and not decoupled:
                g = g + decay * p
            mean = beta1 * m + rest1 * g
            square = beta2 * v + rest2 * g * g
            moved = decayed - rate * mean / (square.sqrt() * correction + eps)
            changes += [(m, mean), (v, square), (p, moved)]
        for old, new in changes:
            old.copy_(new if skip is None else torch.where(skip, old, new))
