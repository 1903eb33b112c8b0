"""The gradient backend that goes through Lightning's strategy."""

import contextlib
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.core.ranks import as_one
from lightning_rl.trainer import private_lightning
from lightning_rl.update.backend import GradientBackend, take_gradients


class StrategyBackend(GradientBackend):
    """Leaves the backward pass, the reduction and the optimizer step to the Trainer's strategy.

    Use it with a strategy of your own that changes one of those. It is slower than the default, since none of
    them can be compiled or fused.
    """

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        strategy = self.trainer.strategy
        # DDP would wait for the gradients of all objectives.
        unsynced = getattr(strategy, "block_backward_sync", contextlib.nullcontext)
        with unsynced(), private_lightning.without_gradient_hooks(self.trainer):
            strategy.backward(loss, None, inputs=list(parameters))
        return take_gradients(parameters)

    def reduce(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return as_one(gradients, lambda flat: self.trainer.strategy.reduce(flat, reduce_op="mean"))

    def step(self, optimizer: Optimizer) -> None:
        with private_lightning.without_gradient_hooks(self.trainer):
            self.trainer.strategy.optimizer_step(optimizer, lambda: None)
