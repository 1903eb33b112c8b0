"""The base of `RLModule` that loads weights, building the networks first if there are none."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule

from lightning_rl.checkpoint import arguments, changes, io, limits
from lightning_rl.checkpoint.format import upgrade
from lightning_rl.errors import ConfigError
from lightning_rl.schedules import Scheduled
from lightning_rl.specs import EnvSpec

if TYPE_CHECKING:
    from lightning_rl.module import RLModule

Agent = TypeVar("Agent", bound="RLModule")


class LoadsWeights(LightningModule):
    """Keeps the spaces and the frame count with the weights."""

    #: If a checkpoint has given the arguments: the bytes that its size allows for the networks.
    size_limit: int | None = None
    #: Whether its spaces were inferred from a dataset. It then also trains in any env that it can act in.
    spec_is_inferred = False
    #: Which episodes of a dataset it has learnt from, and which were held out. See `datasets.split`.
    dataset_split: dict[str, Any]
    #: Of the checkpoint that is being loaded: how its arguments differ from ours, and its `total_frames`.
    _loading: tuple[changes.Changes, int | None] | None = None

    @property
    def _agent(self) -> "RLModule":
        return cast("RLModule", self)

    def _head(self) -> Any:
        return self._agent.spec and getattr(self._agent.actor, "head", None)

    def get_extra_state(self) -> dict[str, Any]:
        agent = self._agent
        state = {"spec": agent.spec and dataclasses.asdict(agent.spec), "frames": agent.frames}
        state |= {"float64": agent.lr.value.dtype == torch.float64, "is_warm": agent.is_warm}
        state |= {"spec_is_inferred": self.spec_is_inferred, "split": self.dataset_split}
        return state | {"is_linear": getattr(self._head(), "is_linear", False)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._agent.frames, self._agent.is_warm = state["frames"], state.get("is_warm", False)
        self.spec_is_inferred, self.dataset_split = (
            state.get("spec_is_inferred", False),
            state.get("split", {}),
        )
        if hasattr(self._head(), "is_linear"):
            self._head().is_linear = state.get("is_linear", False)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights. An agent without networks first builds them from the saved spec.

        If the weights come with a checkpoint's arguments, ours prevail where they differ.
        """
        agent = self._agent
        agent.warm_start = None
        (changed, budget), self._loading = self._loading or ({}, None), None
        extra, built = state_dict["_extra_state"], agent.spec is not None
        try:
            with torch.random.fork_rng(devices=[]):
                agent.build_for(EnvSpec.from_dict(extra["spec"]))
            if not built:
                self.to(self.device, torch.float64 if extra["float64"] else self.dtype)
            try:
                result = super().load_state_dict(state_dict, *args, **kwargs)
            except RuntimeError as error:
                detail = str(error).splitlines()[1].strip()[:200]
                raise ConfigError(f"model: the saved weights are of other networks. {detail}") from error
        except ConfigError as error:
            if not changed or not str(error).startswith("model:"):
                raise
            raise ConfigError(f"{error} ({changes.listing(changed)}.)") from error
        for schedule in agent.own_modules():
            if isinstance(schedule, Scheduled) and schedule.name in changed:
                schedule.seek(agent.frames, budget or max(agent.frames, 1))
        with torch.no_grad():
            for member in agent.role_agents:
                member.reconfigure(changed.keys())
        return result

    @classmethod
    def load_from_checkpoint(  # type: ignore[override, misc]
        cls: type[Agent],
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device = "cpu",
        strict: bool = True,
        **overrides: Any,
    ) -> Agent:
        """The saved agent, ready to `act`. It needs no env, and runs no code that the file names.

        Args:
            checkpoint_path: A path or an fsspec URL.
            map_location: The device to put the agent on.
            strict: Whether the saved weights must match the networks exactly.
            overrides: Constructor arguments that replace the saved ones.
        """
        if overrides.get("init_from"):
            raise ConfigError("init_from starts a new agent, and a loaded one has weights. Give only one.")
        checkpoint = io.read(checkpoint_path)
        # Without `strict`, the caller's own arguments may ask for more than the file holds.
        size_limit = None if overrides and not strict else limits.size_limit(checkpoint_path)
        with limits.within(size_limit):
            agent = arguments.rebuild(cls, upgrade(checkpoint, checkpoint_path)["agent"], overrides)
        agent.size_limit = size_limit
        agent.on_load_checkpoint(checkpoint)
        agent.load_state_dict(checkpoint["state_dict"], strict=strict)
        return agent.to(map_location)
