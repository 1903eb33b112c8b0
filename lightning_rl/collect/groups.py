"""Collecting whole episodes, in groups that start alike."""

from collections.abc import Sequence

import numpy as np
import torch

from lightning_rl.collect.acting import Acting
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.source import Chunk, Request
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import DONE, GROUP, REWARD, VALID, Fields
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.envs.base import Envs
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import Row


class GroupCollector(Collector):
    """Gives chunks that hold one whole episode of each env.

    Each run of `group_size` envs is a group, and is reset with one seed. The run's groups have consecutive
    seeds, over cycles and ranks. After its episode, an env's rows repeat its last one, and are not `valid`.

    Args:
        envs: They wait for a reset once their episode has ended.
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
        fields[GROUP] = torch.from_numpy(numbers)[:, None, None].expand_as(fields[DONE]).clone()
        returns = fields[REWARD].sum((1, 2)).view(count, self._size)
        self._recent[0] += count
        self._recent[1] += int((returns == returns[:, :1]).all(1).sum())
        env_warnings, self.envs.env_warnings = self.envs.env_warnings, []
        return Chunk(fields, None, env_warnings)

    def _play(self, seeds: Sequence[int]) -> list[tuple[np.ndarray, Row]] | None:
        """For each step: the envs that took it, and their rows. None if a worker was lost meanwhile."""
        row = self._row
        steps: list[tuple[np.ndarray, Row]] = []
        self.envs.reset(seeds)
        self.acting.forget(torch.ones(len(seeds), 1, dtype=torch.bool))
        while len(going := np.flatnonzero(~row[DONE])):
            if len(steps) == self._most_steps:
                what = f"an episode that had not ended after {len(steps):,} steps"
                advice = "group_size needs whole episodes, so add a TimeLimit wrapper."
                raise Fault(what, advice).at(int(going[0]))
            steps.append((going, step := {key: row[key][going] for key in self._inputs}))
            if self._is_unusable():  # The chunk's check reports the cause.
                step |= {key: np.ones_like(row[key][going]) for key in self._outputs}
                break
            if len(steps) == 1:
                self._check_alike()
            self.acting.act("explore", None if len(going) == len(seeds) else torch.from_numpy(going))
            if self.envs.step() is not None:
                return None
            self.calls.steps += 1
            step |= {key: row[key][going] for key in self._outputs}
        return steps

    def _check_alike(self) -> None:
        for key in self.envs.layout.inputs():
            groups = self._row[key].reshape(self.envs.num_envs // self._size, self._size, -1)
            if (differs := (groups != groups[:, :1]).any(-1)).any():
                advice = (
                    "group_size needs episodes that start alike. In reset, call super().reset(seed=seed) and "
                    "draw only from np_random."
                )
                raise Fault(f"another first {'.'.join(key)} for the same seed", advice).at(differs.argmax())

    def _padded(self, steps: Sequence[tuple[np.ndarray, Row]]) -> Fields:
        """The steps as `[envs, time]`."""
        envs = np.concatenate([going for going, _ in steps])
        lengths = np.bincount(envs)[:, None]
        time = np.arange(len(steps))
        starts = lengths.cumsum(0) - lengths
        index = envs.argsort(kind="stable")[starts + np.minimum(time, lengths - 1)]
        arrays = {key: np.concatenate([step[key] for _, step in steps])[index] for key in self._row}
        arrays[VALID] = valid = (time < lengths)[..., None]
        arrays[REWARD][~valid] = 0
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def metrics(self) -> dict[str, float]:
        (groups, alike), self._recent = map(sum, self._ranks.exchange(*self._recent)), [0, 0]
        return {"groups_without_signal": alike / groups} if groups else {}

    def state_dict(self) -> StateDict:
        return {"envs": self.envs.state_dict(), "groups": self.groups, "recent": list(self._recent)}

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        self.envs.restore(state["envs"], seeds)
        self._recent = list(state["recent"])
        return 0
