"""Letting an agent's own learning-rate schedules move the groups of its optimizers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from lightning_rl.schedules import Scheduled
from lightning_rl.update.optimizer_state import FOLLOWED

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


class Rates:
    """A group follows a schedule for as long as nobody else writes its `lr`.

    A group of the user's own optimizer follows a schedule if it starts at that schedule's first value.

    Attributes:
        moving: The schedules that groups follow.
    """

    def __init__(self, agent: "RLModule", optimizers: Sequence[Optimizer]) -> None:
        self._followers: list[tuple[Optimizer, int, Scheduled]] = []
        objectives, optimizer_config, used = agent.all_objectives(), agent.optimizer_config, set()
        for optimizer in optimizers:
            made_for = getattr(optimizer, "objective_name", None)
            for index, group in enumerate(optimizer.param_groups):
                held = set(group["params"])
                for objective in objectives:
                    if (
                        objective.name == made_for
                        if made_for
                        else not held.isdisjoint(objective.parameters())
                    ):
                        schedule = optimizer_config.schedule(agent, objective, group.get("name"))
                        if group.get("initial_lr", group.get("lr")) == schedule.number:
                            used.add(schedule.name)
                            self._follow(optimizer, index, schedule)
                        break
        self.moving = list({schedule.name: schedule for *_, schedule in self._followers}.values())
        if not any(hasattr(optimizer, "objective_name") for optimizer in optimizers):
            self._warn_of_unused(agent, optimizers, used)

    def _follow(self, optimizer: Optimizer, index: int, schedule: Scheduled) -> None:
        if schedule.function:
            optimizer.param_groups[index][FOLLOWED] = schedule.number
            self._followers.append((optimizer, index, schedule))

    @staticmethod
    def _warn_of_unused(agent: "RLModule", optimizers: Sequence[Optimizer], used: set[str]) -> None:
        unused = [s.name for s in agent.optimizer_config.by_part.values() if s.name not in used]
        unused += ["lr"] * (agent.sets("lr") and "lr" not in used)
        asked = getattr(agent.optimizer_config.factory, "func", agent.optimizer_config.factory)
        unused += ["optimizer"] * (agent.sets("optimizer") and all(type(o) is not asked for o in optimizers))
        if unused:
            rank_zero_warn(
                f"Your configure_optimizers makes its own optimizers, without {', '.join(unused)}."
            )

    def seek(self, frames: int, total_frames: int) -> None:
        """Give each group that follows a schedule its rate at `frames`."""
        for follower in list(self._followers):
            optimizer, index, schedule = follower
            group = optimizer.param_groups[index]
            if group["lr"] == group.get(FOLLOWED):
                schedule.seek(frames, total_frames)
                group["lr"] = group[FOLLOWED] = schedule.number
            else:
                self._followers.remove(follower)
                self.moving = [s for s in self.moving if any(s is theirs for *_, theirs in self._followers)]
                group[FOLLOWED] = None
                rank_zero_warn(
                    f"A scheduler or callback set a rate, so it no longer follows {schedule.name}."
                )
