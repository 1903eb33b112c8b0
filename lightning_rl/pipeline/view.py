"""All of an agent that the data side gets."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields
from lightning_rl.core.ranks import Ranks
from lightning_rl.envs.codec import codec_of
from lightning_rl.needs import Criterion, Needs
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.policy.inference import Inference
from lightning_rl.policy.policy import BasePolicy, Policy
from lightning_rl.postproc.chain import Chain, ChunkStep
from lightning_rl.specs import EnvSpec

#: Agents with fewer parameters act faster on a CPU than on a GPU, and gain little from threads.
SMALL = 1_000_000


class Curriculum(Protocol):
    """What changes the task as a run goes on, alike on every rank."""

    def advance(self, chunk: Fields, before: int, frames: int, ranks: Ranks) -> None:
        """See this rank's raw chunk, with which the run went from `before` to `frames`."""

    def metrics(self) -> dict[str, float]:
        """Numbers to log."""

    def state_dict(self) -> StateDict:
        """What a checkpoint must hold."""

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`."""


@dataclasses.dataclass(frozen=True)
class Intake:
    """How an agent acts in the envs that train it, and takes in their chunks.

    Attributes:
        policy: What acts.
        chain: The postproc.
        lags: Whether a row may be learnt from in a later cycle than the one in which its action was chosen.
        curriculum: What changes the task, if anything does.
        unobserved: A context after which the agent's statistics are as before, for rows that it has seen.
    """

    policy: BasePolicy
    chain: Chain
    lags: bool = False
    curriculum: Curriculum | None = None
    unobserved: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext


@dataclasses.dataclass(frozen=True)
class AgentView:
    """An agent that has its networks and is on its device.

    Attributes:
        needs: What it asks of its data.
        inference: Has its policy.
        postproc: Makes its own steps, which follow the user's.
        device: Where it learns.
        dtype: Its type of floats.
        compiled: Whether acting is to be compiled.
        is_small: Whether it acts faster on a CPU, and gains little from threads.
        frames: The frames that it has been trained for.
        is_warm: Whether its policy is to act during warm-up.
        criteria: What its evaluation episodes are measured by, beside the return.
        unobserved: See `Intake`.
    """

    needs: Needs
    inference: Inference
    postproc: Callable[[Ranks], Sequence[ChunkStep]]
    device: torch.device
    dtype: torch.dtype
    compiled: bool
    is_small: bool
    frames: int
    is_warm: bool
    criteria: Sequence[Criterion]
    unobserved: Callable[[], AbstractContextManager[None]]

    @property
    def policy(self) -> Policy:
        """Its own policy."""
        return self.inference.policy

    def intake(self, env: object, steps: Sequence[ChunkStep], settings: DataConfig, ranks: Ranks) -> Intake:
        """For training in envs like `env`, or in none, with the user's postproc `steps`."""
        return Intake(self.policy, Chain(steps, self.postproc(ranks)), unobserved=self.unobserved)

    def judged_in(self, spec: EnvSpec) -> tuple[BasePolicy, EnvSpec]:
        """What acts in an evaluation env with these spaces, and the spaces in which its rows are held."""
        return self.policy, dataclasses.replace(spec, observation=self.policy.spec.observation)


def is_small(networks: torch.nn.Module) -> bool:
    """Whether there is no convolution or codec, and fewer than `SMALL` parameters are trained."""
    is_heavy = any(isinstance(module, torch.nn.Conv2d) or codec_of(module) for module in networks.modules())
    return not is_heavy and sum(p.numel() for p in networks.parameters() if p.requires_grad) < SMALL
