"""The base of parts that join any agent without subclassing it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.core import names
from lightning_rl.core.fields import VALID, flatten, to_tensordict
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError
from lightning_rl.needs import Criterion, Needs
from lightning_rl.networks.actors import Explorer
from lightning_rl.networks.builder import Networks
from lightning_rl.update.objective import Objective
from lightning_rl.update.preparing import normalized_rows


@dataclasses.dataclass(frozen=True)
class Cycle:
    """Where a run stands at the end of a cycle. It is the same on every rank.

    Attributes:
        frames: The frames so far, over all ranks.
        new_frames: Those of this cycle.
        updates: The updates so far.
        new_updates: Those of this cycle.
        updates_left: About how many the rest of `total_frames` pays for.
    """

    frames: int
    new_frames: int
    updates: int
    new_updates: int
    updates_left: int


class Extension(names.RecordsArguments, names.Storable, nn.Module):
    """A part that joins an agent through its `extensions`. Override the hooks that you need.

    Checkpoints hold its constructor arguments and its `state_dict`. Its losses, `reward`, `on_minibatch`
    and `after_step` are compiled with the update, so they keep their state in buffers.

    Attributes:
        needs_env: Whether it is refused in an offline run.
        for_team: With several agents, each role gets a copy of an extension. If this is true there is one
            for all: its `objectives` are the team's, and hooks that get data see the first role's.
        name: Its class's name in snake case, with a number from the second of a class on.
        agent: The `RLModule` that it has joined.
        arguments: Its constructor arguments as plain data, from which a checkpoint makes it again.
        ranks: The job's ranks, during a fit.
    """

    needs_env: ClassVar[bool] = False
    for_team: ClassVar[bool] = False
    name: str
    agent: Any
    ranks: Ranks

    # Hooks, in the order in which they are first called.

    def needs(self, needs: Needs) -> Needs:
        """The agent's needs with this part's own, such as an `info` key."""
        return needs

    def build(self, networks: Networks) -> None:
        """Make any networks, once the agent has its own. Raise a `refusal` if it or the spaces do not fit."""

    def explorer(self) -> Explorer | None:
        """What is to sample actions while the agent explores. Workers get a copy of it."""
        return None

    def objectives(self, objectives: Sequence[Objective]) -> Sequence[Objective]:
        """The objectives so far, with new ones after them, or with a term added by `Objective.plus`."""
        return objectives

    def postproc(self) -> Sequence[Callable[[TensorDict], TensorDict]]:
        """Steps that run before `on_chunk`. Make one a `Postproc` to keep state for each env."""
        return ()

    def on_fit_start(self) -> None:
        """Load what only training needs. The agent is on its device, and any dataset is in the buffer."""

    def on_chunk(self, chunk: TensorDict) -> TensorDict:
        """See or change each raw `[envs, time]` chunk once, on the agent's device, before it is stored."""
        return chunk

    def reward(self, rows: TensorDict) -> Tensor:
        """The `[rows, 1]` rewards to learn from, given `rows` as the method of that name makes them.

        A rollout's are changed once, before `annotate`. Replay keeps the env's, and each minibatch's are
        changed.
        """
        return rows["next", "reward"]

    def on_minibatch(self, batch: TensorDict) -> TensorDict:
        """Change a raw minibatch, `[rows]` or `[sequences, time]`, once for all objectives of an update."""
        return batch

    def after_step(self, objective: str) -> None:
        """Change weights or buffers in place, after the optimizer step of the objective with this name."""

    def on_cycle_end(self, cycle: Cycle) -> None:
        """Do anything, in plain Python, after a cycle's updates."""

    def metrics(self) -> dict[str, float]:
        """Numbers to log as `name/key` with each row of metrics."""
        return {}

    def criteria(self) -> Sequence[Criterion]:
        """What best.ckpt is chosen by, if the env's return does not say all that this part is for."""
        return ()

    # What it can use.

    def rows(self, batch: TensorDict) -> TensorDict:
        """A raw chunk or minibatch as `[rows]`, with observations as the agent normalises them."""
        return to_tensordict(flatten(normalized_rows(batch, self.agent.policy)))

    def real_rows(self, chunk: TensorDict) -> TensorDict:
        """`rows` of a chunk, without the filler rows that are no transition."""
        rows = self.rows(chunk)
        valid = rows.get(VALID, None)
        return rows if valid is None else rows[valid.squeeze(-1)]

    def refusal(self, why: str) -> ConfigError:
        """The error to raise where this part cannot work, such as `refusal("needs Box actions")`."""
        return ConfigError(f"extensions: {type(self).__name__} {why}.")
