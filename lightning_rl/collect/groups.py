"""Collecting whole episodes, in groups that start alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_rl.collect.acting import Acting
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.source import Chunk, Request
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import DONE, GROUP, REWARD, VALID, Fields
from lightning_rl.core.ragged import aligned
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.envs.base import Envs
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.ragged import joined


def check_alike(argument: str, starts: Fields, others: Fields, hint: str = "") -> None:
    """Refuse `[envs, ...]` first observations that differ from others which the same seeds gave."""
    for key, value in starts.items():
        ours, theirs = aligned([value, others[key]], 1)
        if (differs := ours != theirs).any():
            advice = (
                f"{argument} compares episodes that start alike. In reset, call super().reset(seed=seed) and "
                f"draw only from np_random. {hint}"
            )
            fault = Fault(f"another first {'.'.join(key)} for the same seed", advice)
            raise fault.at(int(differs.nonzero()[0, 0]))


class GroupCollector(Collector):
    """Gives chunks that hold one whole episode of each env.

    Each run of `group_size` envs is a group, and is reset with one seed. The run's groups have consecutive
    seeds, over cycles and ranks. After its episode, an env's rows repeat its last one, and are not `valid`.

    Args:
        envs: What they do after their episode is left out.
        acting: The policy.
        group_size: The envs of a group.
        seed: The run's.
        most_steps: An episode that has not ended by then is taken to be endless.
        ranks: The job's.

    Attributes:
        groups: How many have been played, over all ranks.
    """

    def __init__(
        self, envs: Envs, acting: Acting, group_size: int, seed: int, most_steps: int, ranks: Ranks
    ) -> None:
        super().__init__(envs, acting)
        self._size, self._most_steps, self._ranks = group_size, most_steps, ranks
        self._first_seed = derive(seed, "groups") // 2  # Some envs take no more than 31 bits.
        self.groups = 0
        self._recent = [0, 0]  # Groups since the last row of metrics: all, and those with equal returns.

    @torch.no_grad()
    def next(self, request: Request) -> Chunk:
        count = self.envs.num_envs // self._size
        numbers = np.repeat(self.groups + self._ranks.rank * count + np.arange(count), self._size)
        self.acting.refresh()
        steps = None
        while steps is None:
            steps = self._play((self._first_seed + numbers).tolist())
        self.groups += count * self._ranks.size
        fields = self._padded(steps)
        done = fields[DONE]
        fields[GROUP] = torch.tensor(numbers, device=done.device)[:, None, None].expand_as(done).clone()
        returns = fields[REWARD].sum((1, 2)).view(count, self._size)
        self._recent[0] += count
        self._recent[1] += int((returns == returns[:, :1]).all(1).sum())
        env_warnings = self.envs.env_warnings.copy()
        self.envs.env_warnings.clear()
        return Chunk(fields, None, env_warnings)

    def _play(self, seeds: Sequence[int]) -> list[tuple[Tensor, Fields]] | None:
        """For each step: the envs that took it, and their rows. None if a worker was lost meanwhile."""
        envs, acting, row = self.envs, self.acting, self.acting.tensors
        steps: list[tuple[Tensor, Fields]] = []
        envs.reset(seeds)
        acting.forget(torch.ones(len(seeds), 1, dtype=torch.bool))
        going = every = torch.arange(len(seeds), device=row[DONE].device)
        while len(going):
            if len(steps) == self._most_steps:
                what = f"an episode that had not ended after {len(steps):,} steps"
                advice = "group_size needs whole episodes, so add a TimeLimit wrapper."
                raise Fault(what, advice).at(int(going[0]))
            before = {key: row[key] for key in self._inputs} | acting.observed()
            if self._is_unusable():
                # The chunk's check reports the cause, which may lie in an episode that does not count.
                step = before | {key: torch.ones_like(value) for key, value in self._after().items()}
                going = going if envs.waits else every
                return [*steps, (going, _some(step, going))]
            steps.append((going, step := _some(before, going)))
            if len(steps) == 1:
                starts = acting.observed()
                of_first = _some(starts, every - every % self._size)
                check_alike("group_size", starts, of_first, "A vector env gets a seed for each env.")
            # Envs that cannot wait go on to episodes that do not count, and need legal actions for those.
            acting.act("explore", going if envs.waits and len(going) < len(seeds) else None)
            if envs.step() is not None:
                return None
            self.calls.steps += 1
            step |= _some(self._after(), going)
            going = going[~step[DONE][:, 0]]
        return steps

    def _after(self) -> Fields:
        following = {key: value for key, value in self.envs.ragged().items() if key[0] == "next"}
        return {key: self.acting.tensors[key] for key in self._outputs} | following

    def _padded(self, steps: Sequence[tuple[Tensor, Fields]]) -> Fields:
        """The steps as `[envs, time]`."""
        envs = torch.cat([going for going, _ in steps])
        lengths = envs.bincount()[:, None]
        time = torch.arange(len(steps), device=envs.device)
        index = envs.argsort(stable=True)[lengths.cumsum(0) - lengths + time.minimum(lengths - 1)]
        rows = _some(joined([step for _, step in steps], 1), index.flatten())
        fields = {key: value.unflatten(0, index.shape) for key, value in rows.items()}
        fields[VALID] = valid = (time < lengths)[..., None]
        fields[REWARD].masked_fill_(~valid, 0)
        return self._ragged.fit(fields)

    def metrics(self) -> dict[str, float]:
        (groups, alike), self._recent = map(sum, self._ranks.exchange(*self._recent)), [0, 0]
        return {"groups_without_signal": alike / groups} if groups else {}

    def state_dict(self) -> StateDict:
        return {"envs": self.envs.state_dict(), "groups": self.groups, "recent": list(self._recent)}

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        self.envs.restore(state["envs"], seeds)
        self._recent = list(state["recent"])
        return 0


def _some(fields: Fields, rows: Tensor) -> Fields:
    return {key: value.index_select(0, rows) for key, value in fields.items()}
