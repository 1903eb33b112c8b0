"""How a step of several agents is held as one row, and how one agent's view is taken from it.

The row's observation has, for each role, arrays with a row for each of its agents. What became of an agent
in a step is part of the next observation, so collectors and workers need to know nothing of agents.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.core.aliases import Observation, PlayerName
from lightning_rl.core.fields import MASK, Fields
from lightning_rl.errors import ConfigError
from lightning_rl.multiagent.spaces import TeamSpec
from lightning_rl.specs import EnvSpec, Key, Space, pick

#: The columns of an agent's `status`: it is to move; its last move has its outcome in this step; how
#: its episode ended; a past self plays it.
ACTS, CLOSED, TERMINATED, TRUNCATED, RIVAL = range(5)
STATUS, REWARD, INFO = "status", "reward", "info"
GLOBAL_STATE: Key = ("observation", "global_state")
AGENT_INDEX: Key = ("observation", "agent_index")
#: At the end of a game against a past self: 1, and the learner's score from 0 to 1.
OUTCOME: Key = ("observation", "outcome")
#: What a role's keys begin with in stored rows, followed by its name.
ROLES = "roles"


def joint_spec(team: TeamSpec, infos: int) -> EnvSpec:
    """The spaces of a whole step, with `infos` numbers from each agent's `info`."""
    observations, actions = [], []
    for role, spec in team.specs.items():
        agents = len(team.agents[role])
        parts = {"observation": _stacked(spec.observation, agents), STATUS: _plain("bool", agents, 5)}
        parts[REWARD] = _plain("float32", agents, 1)
        parts |= {INFO: _plain("float32", agents, infos)} if infos else {}
        parts |= {MASK[0]: _plain("bool", agents, sum(spec.action.choices))} if spec.action_mask else {}
        observations.append((role, Space("Dict", children=tuple(parts.items()))))
        actions.append((role, _stacked(spec.action, agents)))
    observations.append((OUTCOME[1], _plain("float32", 2)))
    if team.state:
        observations.append((GLOBAL_STATE[1], team.state))
    return EnvSpec(
        Space("Dict", children=tuple(observations)), Space("Dict", children=tuple(actions)), team=team
    )


def _plain(dtype: str, *shape: int) -> Space:
    return Space("Box", shape, dtype, (-np.inf,), (np.inf,))


def _stacked(space: Space, agents: int) -> Space:
    if space.children:
        return dataclasses.replace(space, children=tuple((n, _stacked(c, agents)) for n, c in space.children))
    kind = "MultiDiscrete" if space.kind == "Discrete" else space.kind
    return dataclasses.replace(space, kind=kind, shape=(agents, *space.shape))


@dataclasses.dataclass(frozen=True)
class RoleView:
    """What the networks of one role see: an agent's own observation, and perhaps two more keys.

    Attributes:
        name: The role.
        own: The spaces that the env gives its agents.
        indexed: The agents that `agent_index` counts; none if they are not told it.
        state: The space of `global_state`, which acting never needs.
    """

    name: str
    own: EnvSpec
    indexed: tuple[PlayerName, ...]
    state: Space | None

    @property
    def _nests(self) -> bool:
        """Whether the agent's own observation moves under the key `observation`, to make room."""
        return self.own.observation.kind != "Dict" and bool(self.indexed or self.state)

    def spec(self, *, learning: bool) -> EnvSpec:
        """The spaces for acting, or for `learning`."""
        own = self.own.observation
        added = {AGENT_INDEX[1]: Space("Discrete", (), "int64", (0,), (len(self.indexed) - 1,))}
        added = (added if self.indexed else {}) | (
            {GLOBAL_STATE[1]: self.state} if learning and self.state else {}
        )
        children = (("observation", own),) if self._nests else own.children
        if taken := added.keys() & dict(children).keys():
            raise ConfigError(
                f"env: the observation of {self.name} has a key {min(taken)}, which is ours. Rename it."
            )
        observation = Space("Dict", children=(*children, *added.items())) if added or self._nests else own
        privileged = (GLOBAL_STATE[1],) if self.state else ()
        return EnvSpec(observation, self.own.action, self.own.action_mask, privileged)

    def index(self, agent: PlayerName) -> int:
        """An agent's `agent_index`."""
        if agent not in self.indexed:
            known = ", ".join(map(str, self.indexed))
            raise ConfigError(f"agent_index: the policy is told which of {known} it plays, and not {agent}.")
        return self.indexed.index(agent)

    def extend(self, observation: Observation, agent: PlayerName, *, batched: bool) -> Any:
        """An agent's raw observation, or a batch of them, as the policy takes it."""
        added = {}
        if self.indexed:
            first = pick(observation, next(self.own.observation.leaves(()))[1]) if batched else 0
            added[AGENT_INDEX[1]] = np.full(np.shape(first)[:1], self.index(agent))
        if self._nests:
            return {"observation": observation} | added
        return {**observation, **added} if added else observation

    def sources(self) -> dict[Key, Key]:
        """For each key that the policy reads: the key in a joint row."""
        base, inner = ("observation", self.name), ("observation",) if self._nests else ()
        keys = {(*inner, *key): (*base, *key) for key in self.own.observations}
        return keys | ({MASK: (*base, *MASK)} if self.own.action_mask else {})


class RoleReader:
    """Takes a role's `[..., agents, ...]` inputs out of joint rows.

    Args:
        view: What the role's networks see.
        agents: The role's agents in the env at hand.
    """

    def __init__(self, view: RoleView, agents: Sequence[PlayerName]) -> None:
        self.name, self.size, self._sources = view.name, len(agents), view.sources()
        self._index = torch.tensor([view.index(agent) for agent in agents]) if view.indexed else None

    def own(self, fields: Fields, name: str, at: Key = ()) -> torch.Tensor:
        """The role's `STATUS`, `REWARD` or `INFO`."""
        return fields[(*at, "observation", self.name, name)]

    def __call__(self, fields: Fields, at: Key = ()) -> Fields:
        """The observation and any mask, from the keys under `at`."""
        inputs = {key: fields[(*at, *source)] for key, source in self._sources.items()}
        if self._index is not None:
            status = self.own(fields, STATUS, at)
            inputs[AGENT_INDEX] = self._index.to(status.device).expand(status.shape[:-1])
        return inputs
