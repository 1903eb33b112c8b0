"""The user's source, with the agent's actions for it and a check of what it gives."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.buffers.base import transitions
from lightning_rl.collect.source import Chunk, Request, Source
from lightning_rl.core.aliases import ActionMask, Observation, StateDict
from lightning_rl.core.fields import (
    DONE,
    MASK,
    METRICS,
    REWARD,
    TERMINATED,
    TRUNCATED,
    VALID,
    Fields,
    flatten,
    nest,
)
from lightning_rl.core.ragged import Ragged
from lightning_rl.envs.calls import CallLog
from lightning_rl.envs.checks import forbidden, outside
from lightning_rl.envs.faults import InfoNames
from lightning_rl.envs.layout import ActionCaster, Layout
from lightning_rl.envs.ragged import ragged_reader
from lightning_rl.errors import ConfigError
from lightning_rl.networks.modes import Mode
from lightning_rl.policy.inference import Inference
from lightning_rl.specs import Key

_CPU = torch.device("cpu")


class Conformed(Source):
    """Turns the arrays of a user's source into chunks of the run's layout.

    Args:
        source: The user's.
        layout: The shape of a transition.
        num_envs: The envs of this rank.
        inference: Has the learner's policy.
        on_policy: Whether every action must be that policy's.
    """

    def __init__(
        self, source: Source, layout: Layout, num_envs: int, inference: Inference, *, on_policy: bool
    ) -> None:
        self._source, self._name, self.calls = source, f"source: {type(source).__name__}", CallLog()
        if inference.policy.state_size or inference.policy.explorer:
            raise ConfigError(
                f"{self._name} cannot serve a policy that keeps a state for each env, such as a memory, a "
                "planner or an explorer. Give an env instead."
            )
        self._layout, self._num_envs = layout, num_envs
        self._inference, self._on_policy = inference, on_policy
        self._cast = ActionCaster(layout.spec.action, _CPU)
        self._lost: np.ndarray | None = None

    def start(self, seeds: Sequence[int]) -> None:
        self._source.start(seeds)

    def next(self, request: Request) -> Chunk:
        chosen: list[Fields] = []

        @torch.no_grad()
        def act(observations: Observation, action_mask: ActionMask = None) -> Any:
            inputs = self._inference.read(observations, action_mask, None, batch=(self._num_envs,))
            with Mode(policy := self._inference.policy, training=False):
                action = policy.forward(inputs, "random" if len(chosen) < request.random_steps else "explore")
            chosen.append({key: value.cpu() for key, value in action.items()})
            return self._cast.batch({key: value.numpy() for key, value in self._cast(chosen[-1]).items()})

        fields = self._conformed(self._source.next(request._replace(act=act)), request)
        if not self._restore_unclipped(fields, chosen) and self._on_policy:
            raise ConfigError(
                f"{self._name} must give the actions of request.act, called once for each step, since an "
                "on-policy agent learns only from its own. For other data, use an off-policy agent."
            )
        lost, self._lost = self._lost, None
        return Chunk(fields, lost, [InfoNames({*self._layout.info_names()})])

    def _conformed(self, given: Any, request: Request) -> Fields:
        if not isinstance(given, Mapping):
            raise ConfigError(
                f"{self._name}.next must return a dictionary or TensorDict, got {type(given).__name__} at "
                f"frame {request.frames:,}. If it has run out of data, lower total_frames."
            )
        ragged, given = self._ragged(flatten(given))
        fields = {key: torch.as_tensor(value).detach().cpu().clone() for key, value in given.items()}
        shapes = {key: shape for key, shape in self._layout.shapes().items() if key[:2] != METRICS}
        if missing := [".".join(k) for k in shapes if k not in fields and k not in (TRUNCATED, DONE, VALID)]:
            raise ConfigError(f"{self._name} gave no {' and no '.join(missing)}.")
        if unknown := [".".join(key) for key in fields if key not in shapes]:
            raise ConfigError(
                f"{self._name} gave {unknown[0]}, which is none of {', '.join(map('.'.join, shapes))}. Leave "
                "it out, or put it under next.info and name it in info_keys."
            )
        size = fields[REWARD].shape[:2]
        if len(size) < 2 or size[0] != self._num_envs or not 0 < size[1] <= request.steps:
            raise ConfigError(
                f"{self._name} gave next.reward the shape {list(fields[REWARD].shape)}. It must be [envs, "
                f"time], with num_envs={self._num_envs} and up to request.steps={request.steps} steps."
            )
        for key, value in fields.items():
            shape, dtype = shapes[key]
            fields[key] = self._as(key, value, (*size, *shape), dtype)
        for key, value in ragged.items():
            if len(value) != size.numel():
                raise ConfigError(
                    f"{self._name} gave {'.'.join(key)} for {len(value)} steps, not {size.numel()}."
                )
            fields[key] = value.unflatten(0, size)
        fields = Ragged(self._layout.spec).fit(fields)
        for key, leaf in self._layout.spec.actions.items():
            if not (leaf.is_box or leaf.is_pointer) and (bad := outside(leaf, fields[key])).any():
                raise ConfigError(f"{self._name} gave the action {fields[key][bad][0]}, outside {leaf}.")
        if MASK in fields and forbidden(transitions(fields), self._layout.spec).any():
            why = "is no legal item" if self._layout.spec.choose_from else "its action_mask forbids"
            raise ConfigError(f"{self._name} gave an action that {why}.")
        cut = fields.get(TRUNCATED, False) | fields.get(DONE, False) & ~fields[TERMINATED]
        return fields | {TRUNCATED: cut, DONE: fields[TERMINATED] | cut}

    def _ragged(self, given: dict[Key, Any]) -> tuple[Fields, dict[Key, Any]]:
        """What has any number of items, as `[envs * time, items, ...]`; and the rest of what was given."""
        spec = self._layout.spec
        if not spec.sequences:
            return {}, given
        own = [key for key, leaf in spec.observations.items() if leaf.is_ragged]
        if spec.choose_from and spec.action_mask:
            own.append(MASK)
        reader, rest = ragged_reader(self._layout), dict(given)
        ragged: Fields = {}
        for step in ((), ("next",)):
            keys = [key for key in given for part in own if key[: len(step + part)] == step + part]
            rows = nest({key[len(step) :]: _end_to_end(rest.pop(key)) for key in keys})
            observation, mask = rows.get("observation", {}), {spec.action_mask or "": rows.get(MASK[0])}
            if spec.choose_from and spec.action_mask in dict(spec.observation.children):
                observation |= mask
            ragged |= {(*step, *key): value for key, value in reader.batch(observation, mask).items()}
        return ragged, rest

    def _as(self, key: Key, value: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        value, name = value[..., None] if (*value.shape, 1) == shape else value, ".".join(key)
        if value.shape != shape:
            raise ConfigError(f"{self._name} gave {name} the shape {list(value.shape)}, not {list(shape)}.")
        cast = value.to(dtype)
        if not dtype.is_floating_point and (cast != value).any():
            raise ConfigError(f"{self._name} gave {value[cast != value][0]} in {name}, which holds {dtype}.")
        return cast

    def _restore_unclipped(self, fields: Fields, chosen: list[Fields]) -> bool:
        """Store our actions as they were before clipping, as losses need them. Says whether all are ours."""
        if len(chosen) != fields[REWARD].shape[1]:
            return False
        raw = {key: torch.stack([step[key] for step in chosen], 1) for key in self._layout.spec.actions}
        same = {key: sent.to(fields[key].dtype) == fields[key] for key, sent in self._cast(raw).items()}
        fields |= {key: torch.where(same[key], raw[key], fields[key]) for key in raw}
        return all(equal.all() for equal in same.values())

    def state_dict(self) -> StateDict:
        return {"class": type(self._source).__name__, "own": self._source.state_dict(), "lost": self._lost}

    def restore(self, state: StateDict, seeds: Sequence[int]) -> int:
        is_same_class = state["class"] == type(self._source).__name__
        lost = self._source.restore(state["own"] if is_same_class else {}, seeds)
        self._lost = np.ones(len(seeds), bool) if lost else state["lost"]
        return lost

    def metrics(self) -> dict[str, float]:
        return self._source.metrics()

    def close(self) -> None:
        self._source.close()


def _end_to_end(steps: Any) -> Any:
    """`[envs, time, ...]` as `[rows, ...]`, for nested lists too."""
    if isinstance(steps, (list, tuple)):
        return [step for env in steps for step in env]
    return torch.as_tensor(steps).detach().cpu().flatten(0, 1)
