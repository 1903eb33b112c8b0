"""Runs an agent's objectives on minibatches, eagerly or as compiled graphs."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.compiler.graph import Graph
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields, flatten, to_tensordict
from lightning_rl.errors import RunError
from lightning_rl.networks.target import Updater
from lightning_rl.update.matching import match
from lightning_rl.update.objective import Objective
from lightning_rl.update.step import HALT, TD_ERROR, ObjectiveStep, Stage, UpdateContext

# In this many updates, a first moment of Adam decays to a millionth.
_ZEROING_EVERY = 128


@dataclasses.dataclass(frozen=True)
class UpdatePlan:
    """What one update consists of.

    Attributes:
        objectives: In the order in which they run.
        target_updaters: Each is called after every `every` updates.
        transform: Changes each raw minibatch, once for all objectives.
    """

    objectives: Sequence[Objective]
    target_updaters: Sequence[Updater]
    transform: Callable[[TensorDict], TensorDict] | None


class Engine:
    """One update runs the objectives that are due, in order, and then moves the targets.

    Args:
        compile: Whether to join consecutive stages into compiled graphs. On one rank with Adam,
            an update is then a single graph.

    Attributes:
        updates: How many updates have run.
        adams: What stands in for the optimizers' steps, once it is arranged.
        halted: Whether an objective's `until` has asked, in the latest update, to end the cycle.
    """

    def __init__(self, *, compile: bool) -> None:
        self.compile = compile
        self.updates = 0
        self.halted = False
        self._recent: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._names: dict[str, list[str]] = {}
        self._sums: dict[str, tuple[float, int]] = {}

    def arrange(self, plan: UpdatePlan, optimizers: Sequence[Optimizer], context: UpdateContext) -> None:
        """From now on follow this plan. Its networks must be on their device already."""
        self._first = [Stage(functools.partial(_transform, plan.transform))] if plan.transform else []
        matched = match(plan.objectives, optimizers, fuse=not context.backend.replaces("step"))
        self.steps = [ObjectiveStep(*pair, context) for pair in zip(plan.objectives, matched, strict=True)]
        self.adams = list({adam: None for shares in matched for share in shares for adam in share.adams})
        periods = {objective.every for objective in plan.objectives}
        # A target with a period of its own would double the graphs for a rare copy.
        self._in_step = [updater for updater in plan.target_updaters if updater.every in periods]
        self._apart = [updater for updater in plan.target_updaters if updater.every not in periods]
        self._periods = sorted(periods)
        self._programs: dict[Hashable, list[Callable[[Fields], Fields]]] = {}

    @torch.no_grad()
    def update(self, batch: Fields) -> Tensor | None:
        """Learn from one minibatch, and return its TD errors if a loss gave any."""
        self.updates += 1
        due = tuple(period for period in self._periods if self.updates % period == 0)
        # A graph serves one shape, and minibatches with any number of items come in several.
        kind = (due, *[value.shape for value in batch.values()]) if self.compile else due
        if (program := self._programs.get(kind)) is None:
            program = self._programs[kind] = self._program(due)
        work = dict(batch)
        for segment in program:
            work = segment(work)
        for updater in self._apart:
            if self.updates % updater.every == 0:
                updater()
        if self.updates % _ZEROING_EVERY == 0:
            for adam in self.adams:
                adam.zero_tiny_moments()
        for step in self.steps:
            if step.key in work:
                self._recent[step.objective.name].append(work[step.key])
                self._names[step.objective.name] = step.names
        self.halted = bool(work.get(HALT, False))
        return work.get(TD_ERROR)

    def finish_cycle(self, frames: int) -> None:
        """Fetch the cycle's metrics from the device, and stop the run if a loss was not finite."""
        for name, recent in self._recent.items():
            if not recent:
                continue
            sums = (torch.stack(recent).sum(0) if len(recent) > 1 else recent[0]).tolist()
            if not math.isfinite(sums[0] + sums[-1]):
                raise RunError(
                    f"The {name} loss or its gradient is not finite at frame {frames:,}. No "
                    "checkpoint holds this state. Try a lower lr, max_grad_norm or a normaliser."
                )
            for metric, value in zip(self._names[name], sums, strict=True):
                total, count = self._sums.get(f"{name}/{metric}", (0.0, 0))
                self._sums[f"{name}/{metric}"] = (total + value, count + len(recent))
            recent.clear()

    def take_metrics(self) -> dict[str, float]:
        """The mean of each metric since the last call."""
        sums, self._sums = self._sums, {}
        return {name: total / count for name, (total, count) in sums.items()}

    def state_dict(self) -> StateDict:
        """The counters. Optimizer state is saved by Lightning."""
        return {"updates": self.updates, "sums": dict(self._sums)}

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`."""
        self.updates, self._sums = state["updates"], dict(state["sums"])

    def _program(self, due: tuple[int, ...]) -> list[Callable[[Fields], Fields]]:
        steps = [step for step in self.steps if step.objective.every in due]
        stages = [stage for step in steps for stage in step.stages(tracing=self.compile)]
        stages = [*self._first, *stages] if steps else []
        stages += [Stage(functools.partial(_move, u)) for u in self._in_step if u.every in due]
        program: list[Callable[[Fields], Fields]] = []
        for in_graph, group in itertools.groupby(stages, lambda s: self.compile and s.traceable):
            segment = functools.partial(_run, list(group))
            program.append(Graph(segment) if in_graph else segment)
        return program


def _transform(function: Callable[[TensorDict], TensorDict], work: Fields) -> None:
    work.update(flatten(function(to_tensordict(work))))


def _move(updater: Updater, _: Fields) -> None:
    updater()


def _run(stages: list[Stage], work: Fields) -> Fields:
    for stage in stages:
        stage.run(work)
    return work
