"""PettingZoo's two APIs as one, with a check of what each promises."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_rl.core.aliases import Observation, PlayerName
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.reading import FLAGS, NUMBERS, number
from lightning_rl.errors import ConfigError

_PARTS = ("observations", "rewards", "terminations", "truncations", "infos")


class Turn(NamedTuple):
    """What an agent learns when it is to move or has finished. `reward` is all since its last turn."""

    agent: PlayerName
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    info: Any

    @property
    def done(self) -> bool:
        """Whether the agent has finished."""
        return self.terminated or self.truncated


def open_game(env: Any) -> "Game":
    """The `Game` for a PettingZoo env."""
    return (TurnBased if isinstance(env, sys.modules["pettingzoo"].AECEnv) else Parallel)(env)


def about(agent: PlayerName, fault: Fault) -> Fault:
    """The fault, naming the agent."""
    return Fault(f"{fault.what}, for the agent {agent}", fault.advice, fault.topic)


class Game:
    """Gives turns and takes actions. The episode is over when no turn asks for a move.

    Attributes:
        agents: All that can take part.
    """

    turn_based: bool

    def __init__(self, env: Any) -> None:
        self.env, self.agents = env, tuple(getattr(env, "possible_agents", ()))
        if not self.agents:
            raise ConfigError("env must list in possible_agents every agent that can take part.")
        self._known = frozenset(self.agents)

    def reset(self, seed: int) -> list[Turn]:
        """Begin an episode."""
        raise NotImplementedError

    def step(self, actions: Mapping[PlayerName, Any]) -> list[Turn]:
        """Move each agent that the latest turns have asked to."""
        raise NotImplementedError

    def observations(self) -> Mapping[PlayerName, Any]:
        """What the agents that are in the game, or have just left it, see now."""
        raise NotImplementedError

    def infos(self) -> Mapping[PlayerName, Any]:
        """Just after a reset: each agent's `info`."""
        raise NotImplementedError

    def _turn(
        self, agent: PlayerName, observation: Observation, reward: Any, ended: Any, cut: Any, info: Any
    ) -> Turn:
        if agent not in self._known:
            raise Fault(f"a turn to the agent {agent}, which is not in possible_agents")
        try:
            reward = float(reward if type(reward) in NUMBERS else number("reward", reward))
            if type(ended) not in FLAGS or type(cut) not in FLAGS:
                ended, cut = number("terminated", ended), number("truncated", cut)
            if not math.isfinite(reward):
                raise Fault("a NaN or infinite reward", "It was not stored.")
        except Fault as fault:
            raise about(agent, fault) from fault.__cause__
        return Turn(agent, observation, reward, bool(ended), bool(cut), info)


class Parallel(Game):
    """A `ParallelEnv`."""

    turn_based = False

    def reset(self, seed: int) -> list[Turn]:
        self._seen, self._infos = _mappings(self.env.reset(seed=seed), "reset", ("observations", "infos"))
        return [self._joining(agent, 0.0, self._infos) for agent in self.env.agents]

    def _joining(self, agent: PlayerName, reward: Any, infos: Mapping[PlayerName, Any]) -> Turn:
        if agent not in self._seen:
            raise Fault(f"no observation for the agent {agent}, which is in env.agents")
        return self._turn(agent, self._seen[agent], reward, False, False, infos.get(agent, {}))

    def step(self, actions: Mapping[PlayerName, Any]) -> list[Turn]:
        before = self._seen
        self._seen, rewards, ended, cut, infos = parts = _mappings(
            self.env.step(dict(actions)), "step", _PARTS
        )
        alive, turns = self.env.agents, []
        for agent in actions:
            for name, part in zip(_PARTS[:4], parts, strict=False):
                # What an agent sees after its termination is never used.
                if agent not in part and not (part is self._seen and ended.get(agent)):
                    raise Fault(f"{name} without the agent {agent}, which has just acted")
            observation = self._seen[agent] if agent in self._seen else before[agent]
            turn = self._turn(
                agent, observation, rewards[agent], ended[agent], cut[agent], infos.get(agent, {})
            )
            if turn.done == (agent in alive):
                what = (
                    "finished, but is still in"
                    if turn.done
                    else "is neither terminated nor truncated, but left"
                )
                raise Fault(
                    f"a step in which the agent {agent} {what} env.agents", "PettingZoo's API ties the two."
                )
            turns.append(turn)
        for agent in (agent for agent in rewards if agent not in actions and agent not in alive):
            if rewards[agent]:
                advice = "Keep it in env.agents for as long as it is to be rewarded."
                raise Fault(f"a reward to the agent {agent}, which is not in the game", advice)
        return turns + [self._joining(a, rewards.get(a, 0.0), infos) for a in alive if a not in actions]

    def observations(self) -> Mapping[PlayerName, Any]:
        return self._seen

    def infos(self) -> Mapping[PlayerName, Any]:
        return self._infos


class TurnBased(Game):
    """An `AECEnv`. The steps that remove finished agents are taken here, and are no moves."""

    turn_based = True

    def reset(self, seed: int) -> list[Turn]:
        self.env.reset(seed=seed)
        self._owed = dict.fromkeys(self.agents, 0.0) | dict(self.env.rewards)
        return self._until_a_move()

    def step(self, actions: Mapping[PlayerName, Any]) -> list[Turn]:
        (action,) = actions.values()
        self._take(action)
        return self._until_a_move()

    def _take(self, action: Any) -> None:
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            if type(reward) not in NUMBERS or reward:
                self._owed[agent] += self._turn(agent, None, reward, False, False, None).reward

    def _until_a_move(self) -> list[Turn]:
        env, turns = self.env, []
        while alive := env.agents:  # Each look at the env passes all its wrappers.
            if (agent := env.agent_selection) not in alive:
                raise Fault(f"the agent {agent} as agent_selection, but it is not in env.agents")
            turns.append(turn := self._turn(agent, *env.last()))
            if not math.isclose(turn.reward, self._owed[agent], rel_tol=1e-4, abs_tol=1e-6):
                raise Fault(
                    f"the agent {agent} {turn.reward:g} from last(), and {self._owed[agent]:g} in "
                    "env.rewards since its last turn",
                    "Each step must renew env.rewards, zero the mover's _cumulative_rewards, and call "
                    "_accumulate_rewards().",
                )
            self._owed[agent] = 0.0
            if not turn.done:
                break
            self._take(None)
            if agent in env.agents:
                raise Fault(
                    f"a step(None) that left the finished agent {agent} in env.agents", "Call _was_dead_step."
                )
        if gone := [agent for agent in self._owed if self._owed[agent] and agent not in alive]:
            raise Fault(f"a reward to the agent {gone[0]}, which left env.agents without a last turn")
        return turns

    def observations(self) -> Mapping[PlayerName, Any]:
        return {agent: self.env.observe(agent) for agent in self.env.agents}

    def infos(self) -> Mapping[PlayerName, Any]:
        return self.env.infos


def _mappings(returned: Any, method: str, names: tuple[str, ...]) -> Any:
    is_whole = isinstance(returned, (tuple, list)) and len(returned) == len(names)
    if not (is_whole and all(isinstance(part, Mapping) for part in returned)):
        advice = f"PettingZoo's API calls for ({', '.join(names)}), each a dictionary by agent."
        raise Fault(f"{' '.join(repr(returned).split())[:60]} from {method}", advice)
    return returned
