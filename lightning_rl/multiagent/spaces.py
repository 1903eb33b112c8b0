"""The spaces of a PettingZoo env's roles, and its global state."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from lightning_rl.core.aliases import PlayerName
from lightning_rl.errors import ConfigError
from lightning_rl.multiagent.games import Game
from lightning_rl.multiagent.lineup import Lineup
from lightning_rl.specs import EnvSpec, Space


@dataclasses.dataclass(frozen=True)
class TeamSpec:
    """The agents of a PettingZoo env.

    Attributes:
        agents: For each role that learns: the names of its agents.
        specs: For each of those roles: the spaces of one agent.
        turn_based: Whether agents move one at a time.
        fixed: The agents that fixed players control.
        state: The space of the env's global state, if the agent has asked for it.
    """

    agents: dict[str, tuple[PlayerName, ...]] = dataclasses.field(hash=False)
    specs: dict[str, EnvSpec] = dataclasses.field(hash=False)
    turn_based: bool
    fixed: tuple[PlayerName, ...] = ()
    state: Space | None = None

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> "TeamSpec":
        """Undo `dataclasses.asdict`."""
        return cls(
            {role: tuple(agents) for role, agents in plain["agents"].items()},
            {role: EnvSpec.from_dict(spec) for role, spec in plain["specs"].items()},
            plain["turn_based"],
            tuple(plain["fixed"]),
            plain["state"] and Space.from_dict(plain["state"]),
        )

    @property
    def size(self) -> int:
        """How many agents learn."""
        return sum(map(len, self.agents.values()))

    def __str__(self) -> str:
        roles = "; ".join(f"{role}: {', '.join(map(str, own))}" for role, own in self.agents.items())
        return f"{'turn-based' if self.turn_based else 'parallel'} ({roles})"

    @staticmethod
    def difference(ours: "TeamSpec | None", theirs: "TeamSpec | None", *, acting: bool) -> str | None:
        """To act, it is enough to know each of the env's roles, whatever the number of its agents."""
        is_alike = str(ours) == str(theirs)
        if not (ours and theirs and (theirs.specs.keys() <= ours.specs.keys() if acting else is_alike)):
            return f"agents are {ours or 'a single one'} against {theirs or 'a single one'}"
        for role, spec in theirs.specs.items():
            if found := (ours.specs[role].obstacle if acting else ours.specs[role].difference)(spec):
                return f"{role}'s {found}"
        if not acting and ours.state != theirs.state:
            return f"global state, which central_critic and QMIX read, is {ours.state} against {theirs.state}"
        return None


def team_of(spec: EnvSpec) -> TeamSpec:
    """The agents of an env that has several."""
    assert isinstance(spec.team, TeamSpec)
    return spec.team


def mask_key(game: Game, agents: tuple[PlayerName, ...], named: str | None) -> str | None:
    """The key of these agents' legal actions: the one that the user has `named`, or PettingZoo's own."""
    key, space = named or "action_mask", game.env.observation_space(agents[0])
    infos = [game.infos()[agent] for agent in agents if agent in game.infos()] or game.infos().values()
    is_there = (isinstance(space, spaces.Dict) and key in space.spaces) or any(key in info for info in infos)
    is_discrete = not isinstance(game.env.action_space(agents[0]), spaces.Box)
    return key if is_discrete and (named or is_there) else None


def team_spec(game: Game, lineup: Lineup, mask: str | None, state: np.ndarray | None) -> TeamSpec:
    """Of a game that has just been reset. `state` is its global state, if that is needed."""
    specs = {}
    for role, agents in lineup.roles.items():
        first, *others = (_spec(game.env, agent) for agent in agents)
        for agent, other in zip(agents[1:], others, strict=True):
            if difference := other.difference(first):
                raise ConfigError(
                    f"env: {agent} and {agents[0]} share the role {role}, but the {difference}. Give them "
                    f"roles of their own, as in agent_roles={{{agent}: [{agent}]}}."
                )
        specs[role] = dataclasses.replace(first, action_mask=mask_key(game, agents, mask))
    if mask and not any(spec.action_mask for spec in specs.values()):
        raise ConfigError("action_mask needs discrete actions, and no agent that learns has those.")
    space = None
    if state is not None:
        dtype = "uint8" if state.dtype == np.uint8 else "float32"
        space = Space(
            "Box", state.shape, dtype, *(((0,), (255,)) if dtype == "uint8" else ((-np.inf,), (np.inf,)))
        )
    return TeamSpec(lineup.roles, specs, game.turn_based, tuple(lineup.players), space)


def _spec(env: Any, agent: PlayerName) -> EnvSpec:
    found = {}
    for name in ("observation", "action"):
        try:
            found[name] = getattr(env, f"{name}_space")(agent)
        except (AttributeError, KeyError, TypeError) as error:
            raise ConfigError(
                f"env: {name}_space({agent!r}) must give that agent's space: {error!r}."
            ) from error
    observation, action = (Space.of(space, f"{name} of {agent}") for name, space in found.items())
    return EnvSpec(observation, action)


def state_reader(game: Game) -> Callable[[], np.ndarray]:
    """Gives the env's `state()`, or else all observations side by side, with zeros for absent agents."""
    try:
        game.env.state()
    except NotImplementedError:
        own = {agent: game.env.observation_space(agent) for agent in game.agents}
        absent = {agent: np.zeros(spaces.flatdim(space)) for agent, space in own.items()}

        def joined() -> np.ndarray:
            seen = game.observations()
            parts: Any = [spaces.flatten(own[a], seen[a]) if a in seen else absent[a] for a in own]
            return np.concatenate(parts, dtype=np.float32)

        return joined
    return lambda: np.atleast_1d(game.env.state())
