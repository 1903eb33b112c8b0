"""Gymnasium vector envs in any autoreset mode, on NumPy arrays or on tensors."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch.compiler import is_compiling

from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import Fields
from lightning_rl.core.private_torch import tree_leaves
from lightning_rl.envs import infos
from lightning_rl.envs.base import LocalEnvs
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import Layout, Row
from lightning_rl.envs.ragged import RaggedVector, with_next
from lightning_rl.envs.reading import Reader, unpack
from lightning_rl.envs.simulators import SelfResetting
from lightning_rl.envs.snapshot import EpisodeSnapshot
from lightning_rl.errors import ConfigError
from lightning_rl.specs import Space

#: What Gymnasium and ManiSkill call an episode's last observation.
_FINAL = {"final_obs", "final_observation"}


class Vector(LocalEnvs):
    """One `VectorEnv`. In NEXT_STEP mode, the filler step after an episode is marked not valid.

    Args:
        env: The vector env. If it returns tensors, it is given tensors on the same device.
        layout: The shape of a transition.
        replay_limit: The most actions, over all its envs, to keep for restoring it.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any], layout: Layout, replay_limit: int) -> None:
        self.env = env
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        self._may_lack_final = isinstance(env.unwrapped, SelfResetting)
        self._snapshot = EpisodeSnapshot(env, replay_limit // env.num_envs)
        # This reset only shows where the env lives, so it must leave no trace in a wrapper's statistics.
        read, fresh = Reader(layout, (env.num_envs,)), self._snapshot.lasting.state_dict()
        observation, info = unpack(env.reset(), "reset", 2)
        first = [*read(observation, info).values(), *tree_leaves(observation), None][0]
        self._snapshot.lasting.load_state_dict(fresh)
        self.device = first.device if isinstance(first, torch.Tensor) else None
        self._ragged = RaggedVector(layout, env.num_envs, self.device) if layout.ragged() else None
        self._attach([env], read, layout, layout.row(env.num_envs, self.device))
        self.env_warnings, self._read_one = read.env_warnings, Reader(layout)

    def ragged(self) -> Fields:
        return with_next(*self._ragged.sides) if self._ragged else {}

    def _all_inputs(self) -> Row:
        return {key: self.row[key] for key in self._inputs} | (self._ragged.sides[0] if self._ragged else {})

    def reset(self, seeds: Sequence[int]) -> None:
        self._snapshot.begin(list(seeds))
        observation, info = self._reset(list(seeds))
        for key, value in self._read(observation, info).items():
            self._inputs[key][0][:] = value
        self._done[:], self._valid[:] = False, True
        if self._ragged:
            self._ragged.read(observation, info)
            self._ragged.check(False, False)
        self._snapshot.note_first(self._all_inputs())

    def _reset(self, seeds: Any) -> Any:
        separate = isinstance(self.env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
        return self.env.reset(seed=seeds if separate else seeds[0])

    def _prepare_for_calls(self, seeds: Sequence[int]) -> None:
        def reset() -> Row:
            self.reset(seeds)
            return self._all_inputs()

        self._snapshot.check_calls_can_repeat(reset)

    def step(self) -> None:
        self._snapshot.record(self._cast(self.row), ...)
        self.advance()

    def forget_actions(self) -> None:
        """From now until a reset, only the env's `state_dict` can restore it."""
        self._snapshot.forget()

    def on(self, row: Row) -> "Vector":
        """The same env behind another row."""
        other = copy.copy(self)
        other._use(row)  # noqa: SLF001
        return other

    def advance(self) -> None:
        """`step`, without keeping the actions for a resume."""
        if self._mode is AutoresetMode.NEXT_STEP:
            self._valid[:] = ~(self._done & self._valid)
        returned = self.env.step(self._cast.batch(self._cast(self.row)))
        observation, reward, terminated, truncated, info = unpack(returned, "step", 5)
        self._put(self._reward, self._read.number("reward", reward))
        self._put(self._terminated, self._read.flag("terminated", terminated))
        self._put(self._truncated, self._read.flag("truncated", truncated))
        self._done[:] = done = self._terminated | self._truncated
        values = self._read(observation, info)
        lacks_final = self._may_lack_final and "final_obs" not in info
        for key, value in values.items():
            now, following = self._inputs[key]
            following[:] = value
            if lacks_final:
                self._where(done, now, following)
            now[:] = value
        if self._ragged:
            before = self._ragged.sides[0]
            self._ragged.read(observation, info)
            if lacks_final:
                self._ragged.merge(1, done, before)
        for key, column in self._infos.items():
            self._put(column, self._read.info(info, key))
        if self._mode is AutoresetMode.NEXT_STEP:
            self._reward[:] *= self._valid
            self._truncated[:] |= ~self._valid
            self._done[:] |= ~self._valid
        elif self._mode is AutoresetMode.DISABLED and done.any():
            self._overlay(0, done, *self.env.reset(options={"reset_mask": done}))
        elif lacks_final:
            self._report_missing_final()
        elif self._mode is AutoresetMode.SAME_STEP and (_FINAL & info.keys() or done.any()):
            self._take_final(done, info)
        if self._ragged:
            self._ragged.check(self._terminated, done & (self._mode is AutoresetMode.NEXT_STEP))

    def _put(self, column: Any, value: Any) -> None:
        column[:] = value if self.device is None else torch.as_tensor(value)

    def _report_missing_final(self) -> None:
        if (self._truncated & ~self._terminated).any():  # After a termination, no value is read from it.
            advice = (
                "Its value is needed at a time limit. Put each env's last observation in info['final_obs']."
            )
            self.env_warnings.append(Fault("no final_obs at a truncation", advice))

    def _take_final(self, done: Any, info: dict[str, Any]) -> None:
        if not (present := _FINAL & info.keys()):
            raise Fault(
                "no final observation", "In SAME_STEP mode, info must hold final_obs when an episode ends."
            )
        final, final_info = info[min(present)], info.get("final_info", {})
        if isinstance(final, np.ndarray) and final.dtype == object:
            finals = {
                i: (final[i], {k: v[i] for k, v in final_info.items() if isinstance(v, np.ndarray)})
                for i in np.flatnonzero(done)
            }
            for i, own in finals.items():
                for key, value in self._read_one(*own).items():
                    self._inputs[key][1][i] = value
            if self._ragged and finals:
                self._ragged.overlay_finals(done, list(finals.values()))
        else:
            self._overlay_final(done, final, final_info)
        for key, column in self._infos.items():
            if infos.find(final_info, key[-1]):
                self._put(ending := 0 * column, self._read.info(final_info, key))
                self._where(done, ending, column)

    def _overlay_final(self, done: Any, final: Any, info: Any) -> None:
        """Take a whole batch of final observations, in which the envs that go on may have anything."""
        try:
            self._overlay(1, done, final, info)
            return
        except Fault:  # Only now look at which envs ended, since that makes a GPU wait.
            if is_compiling():
                raise
        if any(ended := done.tolist()):
            rows = [i if has_ended else ended.index(True) for i, has_ended in enumerate(ended)]
            try:
                self._overlay(1, done, _rows(final, rows, self.layout.spec.observation), _rows(info, rows))
            except Fault as fault:
                fault.env = None if fault.env is None else rows[fault.env]
                raise

    def _overlay(self, side: int, done: Any, observation: Any, info: Any) -> None:
        for key, value in self._read(observation, info).items():
            self._where(done, value, self._inputs[key][side])
        if self._ragged:
            self._ragged.overlay(side, done, observation, info)

    def _where(self, done: Any, new: Any, old: Any) -> None:
        # Indexing by a mask would make a GPU wait for the host.
        where: Any = np.where if self.device is None else torch.where
        old[:] = where(done.reshape(-1, *[1] * (old.ndim - 1)), new, old)

    def state_dict(self) -> list[StateDict]:
        row = {key: torch.as_tensor(value).clone() for key, value in (self.row | self.ragged()).items()}
        return [self._snapshot.state_dict() | {"row": row}]

    def restore(self, states: list[StateDict], seeds: Sequence[int]) -> np.ndarray:
        if self.calls.made:
            self._prepare_for_calls(seeds)
        catch_up = self.calls.replayer(self.env)
        if not (restored := self._rewind(states[0], catch_up)):
            catch_up(0)
            self._snapshot.lasting.load_state_dict(states[0]["wrappers"])
            self.reset(seeds)
        return np.full(self.num_envs, not restored)

    def _rewind(self, state: StateDict, catch_up: Callable[[int], None]) -> bool:
        snapshot, row = self._snapshot, {key: torch.as_tensor(value) for key, value in self.row.items()}
        steps = list(snapshot.actions(state)) if snapshot.can_replay(state) else None
        if steps is not None:
            catch_up(len(steps) + 1)
            snapshot.rewind(state)
            self.reset(state["seed"])
        if steps is not None and snapshot.starts_alike(state):
            for taken, actions in enumerate(steps):
                catch_up(len(steps) - taken)
                for key, value in actions.items():
                    row[key].copy_(torch.as_tensor(value[0]))
                self.step()
            inputs = self._all_inputs().items()
            is_same = all(torch.equal(torch.as_tensor(v).cpu(), state["row"][k]) for k, v in inputs)
            if not (is_same or snapshot.can_load(state)):
                return False
        elif snapshot.can_load(state):
            catch_up(0)
            self.reset(state["seed"])
            snapshot.forget()
        else:
            return False
        catch_up(0)
        snapshot.load(state)
        for key in row.keys() & state["row"].keys():
            row[key].copy_(state["row"][key])
        if self._ragged:
            self._ragged.sides = [{k: state["row"][k].to(self.device) for k in self.layout.ragged()}] * 2
        return True

    def close(self) -> None:
        self.env.close()


def _rows(batch: Any, rows: list[int], space: Space | None = None) -> Any:
    """A batch with these rows in place of its own. A part of another length is left as it is."""
    parts = dict(space.children) if space and not space.is_ragged else {}
    if isinstance(batch, Mapping):
        return {name: _rows(part, rows, parts.get(name)) for name, part in batch.items()}
    if isinstance(batch, gym.spaces.GraphInstance):
        return type(batch)(*(_rows(part, rows) for part in batch))
    if isinstance(batch, (list, tuple)):
        if parts:
            return [_rows(part, rows, parts.get(place)) for place, part in enumerate(batch)]
        return [batch[i] for i in rows] if len(batch) == len(rows) else batch
    return batch[rows] if getattr(batch, "shape", ())[:1] == (len(rows),) else batch


class SeededVector(Vector):
    """One whose `reset` must take a seed for each env, as groups need."""

    def _reset(self, seeds: Any) -> Any:
        try:
            return self.env.reset(seed=seeds)
        except (gym.error.Error, TypeError, RuntimeError) as error:
            raise ConfigError(
                f"group_size resets a vector env with a list of seeds, one for each env, and "
                f"{type(self.env.unwrapped).__name__} raised {error!r}. Let envs with "
                "equal seeds start alike, or give a single env."
            ) from error
