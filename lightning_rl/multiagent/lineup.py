"""Who plays which agent of a PettingZoo env."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_rl.core import names
from lightning_rl.core.aliases import PlayerName
from lightning_rl.errors import ConfigError, check_int, check_range, suggestion
from lightning_rl.multiagent.players import Player


@dataclasses.dataclass(frozen=True)
class SelfPlay:
    """`RLDataModule` documents the fields."""

    pool: int = 20
    every: int | None = None
    latest: float = 0.5

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SelfPlay":
        """Check the user's mapping."""
        known = [field.name for field in dataclasses.fields(cls)]
        if (key := next((key for key in given if key not in known), None)) is not None:
            raise ConfigError(f"self_play: {key} is none of {', '.join(known)}.{suggestion(str(key), known)}")
        values = vars(cls()) | dict(given)
        every = None if values["every"] is None else check_int("self_play.every", values["every"])
        pool = check_int("self_play.pool", values["pool"])
        return cls(pool, every, check_range("self_play.latest", values["latest"], 0, 1))


@dataclasses.dataclass(frozen=True)
class Lineup:
    """`LineupConfig`, applied to an env's agents.

    Attributes:
        roles: The agents that learn, by role.
        players: The others' players.
        self_play: Its settings, if it is on.
        opponent: In evaluation, plays all learning agents but one.
    """

    roles: dict[str, tuple[PlayerName, ...]]
    players: dict[PlayerName, Player]
    self_play: SelfPlay | None
    opponent: Player | None


class LineupConfig:
    """Made from the arguments of `RLDataModule` that have these names."""

    def __init__(self, agent_roles: Any, players: Any, opponent: Any, self_play: Any) -> None:
        if not isinstance(agent_roles or {}, Mapping) or not all(
            map(names.is_list, (agent_roles or {}).values())
        ):
            raise ConfigError(
                f"agent_roles must list each role's agents, as in {{scout: [a, b]}}; got {agent_roles!r}."
            )
        if not isinstance(players or {}, Mapping):
            raise ConfigError(f"players must name a role or agent, as in {{prey: random}}; got {players!r}.")
        if not isinstance(self_play, (Mapping, bool, type(None))):
            raise ConfigError(
                f"self_play must be true, false or a mapping such as {{pool: 20}}; got {self_play!r}."
            )
        self._roles = {str(role): agents for role, agents in (agent_roles or {}).items()}
        self._players = {str(n): Player(f"players.{n}", player) for n, player in (players or {}).items()}
        self._opponent = None if opponent is None else Player("opponent", opponent)
        #: Whether the agents share their rewards, once an env has been tried.
        self.is_cooperative: bool | None = None
        self._is_on = None if self_play is None else self_play is not False
        self._self_play = SelfPlay.of(self_play if isinstance(self_play, Mapping) else {})

    def __call__(self, agents: Sequence[PlayerName], turn_based: bool) -> Lineup:
        role_of = self._role_of(agents)
        known = [*dict.fromkeys(role_of.values()), *map(str, agents)]
        if (name := next((name for name in self._players if name not in known), None)) is not None:
            raise ConfigError(
                f"players: {name} is none of the env's {', '.join(known)}.{suggestion(name, known)}"
            )
        found = {a: self._players.get(str(a)) or self._players.get(role_of[a]) for a in agents}
        players = {agent: player for agent, player in found.items() if player}
        learners = [agent for agent in agents if agent not in players]
        if not learners:
            raise ConfigError("players has taken every agent, so none is left to learn.")
        if len(learners) < 2 and (self._is_on or self._opponent):
            name = "self_play" if self._is_on else "opponent"
            raise ConfigError(f"{name} needs two agents that learn, and only {learners[0]} does.")
        has_rivals = turn_based and len(learners) > 1 and not self.is_cooperative
        is_on = has_rivals if self._is_on is None else self._is_on
        roles = {role_of[a]: tuple(b for b in learners if role_of[b] == role_of[a]) for a in learners}
        opponent = self._opponent or (
            Player("opponent", "random") if is_on and not self.is_cooperative else None
        )
        return Lineup(roles, players, self._self_play if is_on else None, opponent)

    def assumes_rivals(self, lineup: Lineup) -> bool:
        """Whether `lineup` has an opponent that nobody asked for, in a game that has not been tried."""
        return bool(lineup.opponent and not self._opponent and self.is_cooperative is None)

    def _role_of(self, agents: Sequence[PlayerName]) -> dict[PlayerName, str]:
        by_name = {str(agent): agent for agent in agents}
        chosen: dict[PlayerName, str] = {}
        for role, members in self._roles.items():
            for name in map(str, members):
                if name not in by_name:
                    hint = suggestion(name, by_name)
                    raise ConfigError(f"agent_roles: {name} is none of the env's {', '.join(by_name)}.{hint}")
                if chosen.setdefault(by_name[name], role) != role:
                    raise ConfigError(f"agent_roles: {name} is in both {chosen[by_name[name]]} and {role}.")
        return {a: chosen.get(a) or re.sub(r"[-_ ]?\d+$", "", str(a)) or "agent" for a in agents}
