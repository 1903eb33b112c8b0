"""Players that do not learn: random ones, saved agents and the user's functions."""

import functools
import inspect
import os
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import lightning_rl
from lightning_rl.core import names
from lightning_rl.core.aliases import ActionMask, Observation, PlayerName, StateDict
from lightning_rl.errors import ConfigError, RLError


class Situation(NamedTuple):
    """What a player may ask for, by the names of its parameters.

    Attributes:
        agent: The name of the agent that it plays.
        action_mask: The legal actions, or None.
        action_space: The agent's.
        rng: The generator to draw from, so that a run can be resumed exactly.
        state: A dictionary of its own, empty at the start of an episode.
    """

    agent: PlayerName
    action_mask: np.ndarray | None
    action_space: spaces.Space[Any]
    rng: np.random.Generator
    state: StateDict


class Player:
    """`random`, a checkpoint's path, an agent, or a function from an observation to an action.

    Args:
        argument: What errors call it.
        given: The user's value.
    """

    def __init__(self, argument: str, given: Any) -> None:
        self.argument = argument
        if isinstance(given, os.PathLike) or (isinstance(given, str) and given.endswith(".ckpt")):
            if not os.path.exists(given):  # Another checkpoint may have named it, so it is never a URL.
                raise ConfigError(f"{argument}: there is no file {given}.")
            try:
                given = lightning_rl.RLModule.load_from_checkpoint(given)
            except RLError as error:
                raise ConfigError(f"{argument}: {error}") from error
        if isinstance(given, lightning_rl.RLModule):
            self._function: Any = functools.partial(_saved, given)
        elif isinstance(given, str) and "." not in given:
            if given != "random":
                raise ConfigError(f"{argument} must be random, a .ckpt file or a function, got {given!r}.")
            self._function = _random
        else:
            self._function = names.instance(argument, given, names.Storable)
        signature = inspect.signature(self._function)
        self._asks = [name for name in Situation._fields if name in signature.parameters]
        try:
            signature.bind(None, **dict.fromkeys(self._asks))
        except TypeError as error:
            raise ConfigError(
                f"{argument} must take the observation, and may take any of {', '.join(Situation._fields)} "
                f"by name: {error}."
            ) from error

    def __call__(self, observation: Observation, situation: Situation) -> Any:
        try:
            action = self._function(observation, **{name: getattr(situation, name) for name in self._asks})
        except RLError as error:
            raise ConfigError(f"{self.argument} cannot play {situation.agent}: {error}") from error
        space, mask = situation.action_space, situation.action_mask
        is_legal = action is not None
        if isinstance(space, spaces.Discrete):
            is_legal = space.contains(action) and (mask is None or mask[action - space.start])
        if not is_legal:
            raise ConfigError(
                f"{self.argument} chose {action!r} for {situation.agent}, which is no legal action."
            )
        return action


def _random(
    _: Any, action_space: spaces.Space[Any], action_mask: ActionMask, rng: np.random.Generator
) -> Any:
    action_space.seed(int(rng.integers(2**31)))
    mask = None if action_mask is None else action_mask.astype(np.int8)
    if mask is not None and isinstance(action_space, spaces.MultiDiscrete):
        mask = tuple(np.split(mask, action_space.nvec.cumsum()[:-1]))
    return action_space.sample(mask)


def _saved(
    module: Any, observation: Observation, agent: PlayerName, action_mask: ActionMask, state: StateDict
) -> Any:
    team = module.role_team
    player, spec = (agent, team.members[team.role_of(agent)].policy.spec) if team else (None, module.spec)
    return module.act(
        observation, player=player, action_mask=action_mask if spec.action_mask else None, state=state
    )
