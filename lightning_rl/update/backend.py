"""The seam through which a loss becomes a change of weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.core import names, private_torch
from lightning_rl.core.ranks import Ranks


class GradientBackend(names.RecordsArguments, names.Storable):
    """Takes each objective from its loss to its optimizer step. Override the stages that you want to change.

    This class is the default. The stages that a subclass leaves alone stay fused and compiled, and the others
    run as plain Python. A checkpoint holds its constructor arguments, but no state.

    Attributes:
        ranks: The job's ranks, during a fit.
        trainer: Lightning's Trainer, during a fit.
    """

    ranks = Ranks()
    trainer: Any

    def backward(self, loss: Tensor, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """This rank's gradient for each of an objective's parameters. No `.grad` is left filled."""
        # Unlike backward(), this computes nothing for other objectives, and fires none of DDP's hooks.
        return torch.autograd.grad(loss, parameters, materialize_grads=True)

    def reduce(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """The mean gradients over ranks, which must be the same on each. Under float16 they are scaled."""
        return self.ranks.average(gradients)

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        """The scalar that `max_grad_norm` limits, and that is logged as `grad_norm`."""
        return torch.linalg.vector_norm(torch.stack(private_torch.foreach_norm(list(gradients))))

    def step(self, optimizer: Optimizer) -> None:
        """Change the weights. The clipped gradients are in `.grad`, and are cleared afterwards."""
        optimizer.step()

    def replaces(self, stage: str) -> bool:
        """Whether a subclass overrides the stage of this name."""
        return names.overrides(self, GradientBackend, stage)


def take_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Each parameter's `.grad`, which is cleared; zeros for one that has none."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients
