"""The seam through which transitions enter a run."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lightning_rl.core import names
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields
from lightning_rl.envs.calls import Call, CallLog
from lightning_rl.envs.faults import Fault
from lightning_rl.errors import ConfigError


@dataclasses.dataclass
class Chunk:
    """Transitions of batch size `[envs, time]`, in the run's layout.

    Attributes:
        fields: The transitions.
        lost: A mask of the envs whose open episode was lost just before this chunk, if any.
        env_warnings: See `Envs.env_warnings`.
    """

    fields: Fields
    lost: np.ndarray | None = None
    env_warnings: Sequence[Fault] = ()


@dataclasses.dataclass(frozen=True)
class Budget:
    """How many steps each chunk takes.

    Attributes:
        total: The frames of the whole run.
        warm_up: The frames that are collected with random actions.
        steps: The steps of a full chunk.
        envs: The envs of all ranks, and so the frames of one step.
    """

    total: int
    warm_up: int
    steps: int
    envs: int

    def plan(self, frames: int) -> tuple[int, int]:
        """The steps of the chunk that starts at `frames`, and how many of them are random."""
        steps = min(self.steps, math.ceil((self.total - frames) / self.envs))
        return steps, min(max(math.ceil((self.warm_up - frames) / self.envs), 0), steps)


def _acts_by_itself(*_: object) -> None:
    raise NotImplementedError("Our own sources hold the policy.")


class Request(NamedTuple):
    """What a cycle asks of a `Source`.

    Attributes:
        steps: How many steps each env is to give.
        random_steps: How many of them still belong to the warm-up.
        frames: The run's frames so far, over all ranks.
        budget: Plans the chunks after this one, for a source that works ahead.
        act: Maps `[envs, ...]` raw observations, and any `action_mask=`, to the agent's exploring actions,
            as arrays in the env's units. In the warm-up they are random.
    """

    steps: int
    random_steps: int
    frames: int
    budget: Budget
    act: Callable[..., Any] = _acts_by_itself


class Source(names.RecordsArguments, names.Storable):
    """Gives a run its transitions, in place of the envs that we would step. A subclass defines `next`.

    Each rank has its own. What it gives passes the postproc, enters the buffer and counts as frames.
    Checkpoints hold its constructor arguments and its `state_dict`.

    Attributes:
        observation_space: That of one env. It is needed if the run has no `env`.
        action_space: Likewise.
    """

    observation_space: spaces.Space[Any] | None = None
    action_space: spaces.Space[Any] | None = None
    #: The env objects that it steps in this process.
    simulators: Sequence[object] = ()
    #: The calls that its envs have had, which `start` and `restore` repeat.
    calls: CallLog

    def start(self, seeds: Sequence[int]) -> None:
        """Begin new episodes. There is a seed for each of the rank's `num_envs`."""

    def next(self, request: Request) -> Mapping[str, Any] | Chunk | None:
        """The next `request.steps` steps of each env, or fewer, as arrays or tensors of `[envs, time, ...]`.

        They are `observation`, `action`, and under `next`: `observation`, `reward`, `terminated`, and
        perhaps `truncated`. Each env's steps follow those of the call before.
        """
        raise NotImplementedError

    def state_dict(self) -> StateDict:
        """What it needs to go on exactly, as tensors, arrays and plain data."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`. It is called after `start`."""
        raise ConfigError(f"source: {type(self).__name__} has a state_dict, but no load_state_dict.")

    def close(self) -> None:
        """Release what `start` has opened."""

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        """Go on from a checkpoint. Returns how many envs start afresh from `seeds` instead."""
        self.start(seeds)
        if state:
            self.load_state_dict(state)
        return 0 if state else len(seeds)

    def call(self, call: Call) -> list[Any]:
        """Each env's result, once it has taken the steps that are ordered."""
        raise ConfigError("call_envs reaches the envs that train, and this run steps none.")

    def metrics(self) -> dict[str, float]:
        """Numbers to log under `train/` with each row of metrics."""
        return {}

    def take_timings(self) -> dict[str, float]:
        """Seconds that each side has waited for the other since the last call."""
        return {}


class Idle(Source):
    """The source of an offline run, which collects nothing."""

    def __init__(self) -> None:
        self.calls = CallLog()

    def next(self, request: Request) -> None:
        return None

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        return 0
