"""Letting an agent's own learning-rate schedules move the groups of its optimizers."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_rl.schedules import Scheduled
from lightning_rl.trainer.protocols import Agent
from lightning_rl.update.objective import Objective
from lightning_rl.update.optimizer_config import OptimizerConfig
from lightning_rl.update.optimizer_state import FOLLOWED


class Rates:
    """A group follows a schedule for as long as nobody else writes its `lr`.

    A group of the user's own optimizer follows a schedule if it starts at that schedule's first value.

    Attributes:
        moving: The schedules that groups follow.
    """

    def __init__(self, agent: Agent, config: OptimizerConfig, optimizers: Sequence[Optimizer]) -> None:
        self._scheduled: list[tuple[Optimizer, int, Scheduled]] = []
        objectives, used = [part for whole in agent.all_objectives() for part in whole.divided()], set()
        for optimizer in optimizers:
            for index, group in enumerate(optimizer.param_groups):
                if objective := next((o for o in objectives if _serves(optimizer, group, o)), None):
                    schedule = config.schedule(objective, group.get("name"))
                    if group.get("initial_lr", group.get("lr")) == schedule.number:
                        used.add(schedule.name)
                        self._follow(optimizer, index, schedule)
        self.moving = list({schedule.name: schedule for *_, schedule in self._scheduled}.values())
        if not any(hasattr(optimizer, "objective_name") for optimizer in optimizers):
            _warn_of_unused(agent, config, optimizers, used)

    def _follow(self, optimizer: Optimizer, index: int, schedule: Scheduled) -> None:
        if schedule.function:
            optimizer.param_groups[index][FOLLOWED] = schedule.number
            self._scheduled.append((optimizer, index, schedule))

    def seek(self, frames: int, total_frames: int) -> None:
        """Give each group that follows a schedule its rate at `frames`."""
        for entry in list(self._scheduled):
            optimizer, index, schedule = entry
            group = optimizer.param_groups[index]
            if group["lr"] == group.get(FOLLOWED):
                schedule.seek(frames, total_frames)
                group["lr"] = group[FOLLOWED] = schedule.number
            else:
                self._scheduled.remove(entry)
                self.moving = [s for s in self.moving if any(s is theirs for *_, theirs in self._scheduled)]
                group[FOLLOWED] = None
                rank_zero_warn(
                    f"A scheduler or callback set a rate, so it no longer follows {schedule.name}."
                )


def _serves(optimizer: Optimizer, group: dict[str, Any], objective: Objective) -> bool:
    if made_for := getattr(optimizer, "objective_name", None):
        return bool(objective.name == made_for)
    return not set(group["params"]).isdisjoint(objective.parameters())


def _warn_of_unused(
    agent: Agent, config: OptimizerConfig, optimizers: Sequence[Optimizer], used: set[str]
) -> None:
    unused = [schedule.name for schedule in config.by_part.values() if schedule.name not in used]
    if agent.sets("lr") and "lr" not in used:
        unused.append("lr")
    asked = getattr(config.factory, "func", config.factory)
    if agent.sets("optimizer") and all(type(optimizer) is not asked for optimizer in optimizers):
        unused.append("optimizer")
    if any(group.lr or group.optimizer for objective in agent.all_objectives() for group in objective.groups):
        unused.append("by_role")
    if unused:
        rank_zero_warn(f"Your configure_optimizers makes its own optimizers, without {', '.join(unused)}.")
