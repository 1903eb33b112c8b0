"""A batch of envs behind one row of arrays, whatever their kind and wherever they run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import DONE, REWARD, TERMINATED, TRUNCATED, VALID, Fields
from lightning_rl.envs import wrappers
from lightning_rl.envs.calls import Call, CallLog
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import ActionCaster, Layout, Row
from lightning_rl.envs.reading import Reader
from lightning_rl.envs.simulators import AnyEnv
from lightning_rl.errors import ConfigError


class Envs:
    """The interface that collectors step.

    Attributes:
        row: See `Row`. `next.observation` is always the true successor, never a reset one.
        device: Where the row's tensors are, or None if it holds NumPy arrays.
        env_warnings: For the caller to take after a step: `InfoNames`, and faults that stop only training.
        envs: The env objects in this process.
        simulators: The same, without their wrappers.
        calls: What `start` and `restore` repeat. The caller keeps it up.
    """

    row: Row
    layout: Layout
    env_warnings: list[Fault]
    calls: CallLog
    device: torch.device | None = None
    envs: Sequence[AnyEnv] = ()
    simulators: Sequence[object] = ()
    #: Whether `step` passes an env by once its episode has ended, until the next `reset`.
    waits = False

    @property
    def num_envs(self) -> int:
        """How many envs there are."""
        return len(self.row[REWARD])

    def ragged(self) -> Fields:
        """The rest of the row: `Layout.ragged`, and the same under `next`. A step makes new tensors."""
        raise NotImplementedError

    def reset(self, seeds: Sequence[int]) -> None:
        """Start a new episode in every env."""
        raise NotImplementedError

    def start(self, seeds: Sequence[int]) -> None:
        """`reset` envs that are new, and so have had none of the `calls`."""
        raise NotImplementedError

    def call(self, call: Call) -> list[Any]:
        """Each env's result."""
        raise NotImplementedError

    def step(self) -> np.ndarray | None:
        """Step every env. Returns a mask of the envs whose episode was lost instead, if any."""
        raise NotImplementedError

    def state_dict(self) -> list[StateDict]:
        """What brings the envs back to this point: an entry for each separate simulator."""
        raise NotImplementedError

    def restore(self, states: list[StateDict], seeds: Sequence[int]) -> np.ndarray:
        """Undo `state_dict`. Returns a mask of the envs that start afresh from `seeds` instead."""
        raise NotImplementedError

    def take_timings(self) -> dict[str, float]:
        """Seconds that each side has waited for the other since the last call."""
        return {}

    def close(self) -> None:
        """Release the envs."""
        raise NotImplementedError


class LocalEnvs(Envs):
    """The base of envs that run in this process."""

    def _attach(self, envs: Sequence[AnyEnv], read: Reader, layout: Layout, row: Row) -> None:
        self.simulators = [simulator for env in envs for simulator in wrappers.simulators(env)]
        if len({*map(id, self.simulators)}) < len(self.simulators):
            raise ConfigError(
                "env gives the same object each time, so several envs would step one simulator. "
                "Make a new env in each call."
            )
        self.layout, self.env_warnings = layout, []
        self.calls, self.envs = CallLog(), envs
        self._read, self._cast = read, ActionCaster(layout.spec.action, self.device)
        self._use(row)
        self._valid[:] = True

    def _use(self, row: Row) -> None:
        self.row = row
        self._inputs = {key: (row[key], row[("next", *key)]) for key in self.layout.inputs()}
        self._infos = {key: row[key][:, 0] for key in self.layout.infos()}
        columns = (row[key][:, 0] for key in (REWARD, TERMINATED, TRUNCATED, DONE, VALID))
        self._reward, self._terminated, self._truncated, self._done, self._valid = columns

    def start(self, seeds: Sequence[int]) -> None:
        if self.calls.made:
            self._prepare_for_calls(seeds)
            for env in self.envs:
                self.calls.replayer(env)(0)
        self.reset(seeds)

    def _prepare_for_calls(self, seeds: Sequence[int]) -> None:
        """Reset, since a method may need what that makes, and see that no real machine would be called."""
        raise NotImplementedError

    def call(self, call: Call) -> list[Any]:
        return [result for env in self.envs for result in call.on(env)]
