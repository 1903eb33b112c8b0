"""Gymnasium envs that hold several agents in tuples, as Level-based Foraging and RWARE do."""

from typing import Any

from gymnasium import spaces

from lightning_rl.core.names import Storable
from lightning_rl.errors import ConfigError, require

try:
    from pettingzoo import ParallelEnv
except ModuleNotFoundError:  # Every public name must import without the extras.
    ParallelEnv = object


class TupleAgents(Storable, ParallelEnv):
    """A wrapper that makes `agent_0`, `agent_1` and so on of the parts of an env's Tuple spaces.

    Args:
        env: A Gymnasium env. Its reward is one for each agent, or one that all of them get.
    """

    def __init__(self, env: Any) -> None:
        require("pettingzoo", "pettingzoo", "wrappers: TupleAgents")
        both = (env.observation_space, env.action_space)
        if not all(isinstance(space, spaces.Tuple) for space in both) or len(both[0]) != len(both[1]):
            raise ConfigError(
                "wrappers: TupleAgents needs two Tuple spaces, each with a part for every agent."
            )
        self.env, self.metadata = env, env.metadata
        self.possible_agents = [f"agent_{i}" for i in range(len(env.action_space))]
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Any:
        return self.env.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.env.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._each(observations), dict.fromkeys(self.agents, info)

    def step(self, actions: dict[str, Any]) -> Any:
        observations, rewards, *shared = self.env.step(tuple(actions[agent] for agent in self.agents))
        rewards = self._each(rewards) if hasattr(rewards, "__len__") else dict.fromkeys(self.agents, rewards)
        if shared[0] or shared[1]:
            self.agents = []
        return self._each(observations), rewards, *(dict.fromkeys(self.possible_agents, x) for x in shared)

    def _each(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()
