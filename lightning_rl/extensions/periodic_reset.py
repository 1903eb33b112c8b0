"""Shrink and perturb (Ash and Adams, 2020), against the loss of plasticity (Nikishin et al., 2022)."""

import sys

from torch import Tensor

from lightning_rl import Cycle, Extension, Pretrained, Target, check_int, check_range


class PeriodicReset(Extension):
    """Now and then moves the agent's weights towards new random ones, and restarts their optimizer state.

    weight = keep * weight + (1 - keep) * fresh, in target networks too. Replay, normalisers, frozen
    parameters, `Pretrained` encoders, a learnt temperature, GRPO's reference and other extensions stay as
    they are. There is no reset in the last `every / 2` updates of a run, which could not recover from it.

    Args:
        every: The number of updates between resets. A reset waits for the end of its cycle.
        keep: The share of each weight that stays; 0 starts anew.
    """

    for_team = True

    def __init__(self, every: int = 40_000, keep: float = 0.5) -> None:
        super().__init__()
        self.every, self.keep = check_int("every", every), check_range("keep", keep, 0, 1)

    def on_cycle_end(self, cycle: Cycle) -> None:
        is_due = cycle.updates // self.every > (cycle.updates - cycle.new_updates) // self.every
        if is_due and cycle.updates_left >= self.every / 2:
            self.reset(cycle.updates)

    def reset(self, draw: int) -> None:
        """Reset now, towards this draw of fresh weights."""
        agent = self.agent
        trained = {parameter for objective in agent.all_objectives() for parameter in objective.parameters()}
        for member in agent.role_agents:
            trained -= {*member.extensions.parameters(), *member.parameters(recurse=False)}
        trained -= {p for part in agent.modules() if isinstance(part, Pretrained) for p in part.parameters()}
        drawn = agent.fresh_parameters(draw)
        fresh: dict[Tensor, Tensor] = {
            p: drawn[name].to(p) for name, p in agent.named_parameters() if p in trained
        }
        targets = (m for m in agent.own_modules() if isinstance(m, Target) and m.every < sys.maxsize)
        copies = [pair for target in targets for pair in target.pairs()[0] if pair[1] in fresh]
        for parameter, source in (*copies, *zip(fresh, fresh, strict=True)):
            parameter.lerp_(fresh[source], 1 - self.keep)
        for optimizer in agent.trainer.optimizers:
            for parameter in fresh:
                optimizer.state.pop(parameter, None)
