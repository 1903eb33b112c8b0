"""`init_from`: a new run that starts from a checkpoint's policy."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_rl.checkpoint.arguments import KINDS, parameters
from lightning_rl.core import names
from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError, RLError
from lightning_rl.networks.pretrained import models_from
from lightning_rl.networks.target import Average, Target
from lightning_rl.policy.transfer import copy_policy
from lightning_rl.trainer.protocols import Agent


class WarmStart:
    """The agent to start from, until its weights are copied.

    What is taken from it is recorded among the new agent's arguments, and `init_from` is not. So the new
    run's checkpoints do not depend on the file.

    Args:
        path: The checkpoint.
        load: Loads any agent from a checkpoint.
    """

    def __init__(self, path: Any, load: Callable[..., Agent]) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise ConfigError(f"init_from must be the path of a checkpoint, got a {type(path).__name__}.")
        self._path = os.fspath(path)
        self._taken: dict[str, Any] = {}
        try:
            self.source = load(path)
        except RLError as error:
            raise ConfigError(f"init_from: {error}") from error

    def default(self, agent: Agent, name: str, value: Any, default: Any) -> Any:
        """See `RLModule.warm_default`."""
        cls = type(agent)
        if name not in parameters(cls) or agent.sets(name) or not names.is_default(cls, name, value):
            return value
        if not names.is_default(cls, name, default):
            agent.arguments[name] = self._taken[name] = names.describe(default)
        return default

    def shape(self, agent: Agent, own: StateDict) -> dict[str, Any]:
        """The arguments that shape a policy, with the source's in place of those that are unset."""
        theirs = dict(self.source.policy_arguments)
        theirs["actor"] = names.revive("actor", names.describe(theirs["actor"]), KINDS)  # One of its own.
        shape = {name: self.default(agent, name, value, theirs[name]) for name, value in own.items()}
        # A log's numbers are floats where the env's may be integers.
        policy = self.source.policy
        boxes = {key for key, leaf in policy.spec.observations.items() if leaf.is_box}
        has_items = bool(policy.spec.sequences)  # No log holds those.
        if shape["normalize_observations"] and not has_items and boxes <= policy.normalizer.by_key.keys():
            shape["normalize_observations"] = "all"
            if "normalize_observations" in parameters(type(agent)):
                agent.arguments["normalize_observations"] = "all"
        return shape

    def models(self) -> AbstractContextManager[None]:
        """The context to build in. Pretrained models are the source's, and a file's words fetch no other."""
        return models_from(cast(nn.Module, self.source).state_dict, or_by_name="encoders" not in self._taken)

    @torch.no_grad()
    def apply(self, theirs: Mapping[str, Agent], ours: Mapping[str, Agent]) -> None:
        """Copy policies and normalisers from the source's members into those of a newly built agent."""
        agent, source = next(iter(ours.values())), cast(nn.Module, self.source)
        source.to(next(agent.policy.parameters()).dtype)
        try:
            done = [part for name, member in ours.items() for part in _copy(_start_of(name, theirs), member)]
        except ConfigError as error:
            raise ConfigError(f"init_from: {self._path} cannot start this agent, since {error}") from error
        for target in agent.own_modules():
            if isinstance(target, Target) and not isinstance(target, Average):  # That came with the policy.
                target.network.load_state_dict(target.source.state_dict())
        taken = ", ".join(f"{name}={names.plain(value)}" for name, value in self._taken.items())
        rank_zero_info(
            f"init_from: copied {'; '.join(dict.fromkeys(done))} from {type(source).__name__} in "
            f"{self._path}. All else is new.{f' It also sets {taken}.' if taken else ''}"
        )


def _start_of(name: str, theirs: Mapping[str, Agent]) -> Agent:
    """A member starts from the source's member of its name, or from the only one."""
    if len(theirs) > 1 and name not in theirs:
        raise ConfigError(f"its roles are {', '.join(theirs)}, and not {name or 'a single agent'}.")
    return theirs.get(name, next(iter(theirs.values())))


def _copy(source: Agent, agent: Agent) -> list[str]:
    # A clone's spread is its log's, which is mostly too narrow for an agent that must explore.
    is_given = "log_std" in parameters(type(agent)) and agent.sets("log_std")
    spread = source.on_policy == agent.on_policy and not is_given
    with torch.device("cpu"):
        done = copy_policy(source.policy, agent.policy, spread=spread)
    # A short log's statistics would soon give way to those of exploring, and the policy would misread both.
    for moments in agent.policy.normalizer.by_key.values():
        moments.count = moments.count and max(moments.count, agent.warm_normalizer_frames)
    if agent.reward_normalizer and source.reward_normalizer:
        agent.reward_normalizer.load_state_dict(source.reward_normalizer.state_dict())
        done.append("the reward normaliser")
    return done
