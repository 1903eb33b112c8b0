"""Bringing a simulator back to mid-episode without pickling it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any

import numpy as np
import torch

from lightning_rl.core.aliases import StateDict
from lightning_rl.envs import wrappers
from lightning_rl.envs.layout import Row
from lightning_rl.envs.simulators import AnyEnv
from lightning_rl.errors import ConfigError


class EpisodeSnapshot:
    """What is needed to restore one env: its own `state_dict`, or else the way it got here.

    That way is the seed or generator state of the last reset, and every action since. If only a wrapper
    has a `state_dict`, it is loaded after that way is taken, since it may not cover the env within.
    No action is taken again unless that reset gives the observation that it gave then, which a real
    machine's sensors will not.

    Args:
        env: A Gymnasium env or vector env.
        limit: The most steps to keep. With 0, an env is never stepped in order to restore it.
    """

    def __init__(self, env: AnyEnv, limit: int) -> None:
        self._env, layers = env, [*wrappers.layers(env)]
        self._savers = [layer for layer in layers if wrappers.saves_itself(layer)]
        first_unknown = next(x for x in layers if wrappers.saves_itself(x) or not wrappers.is_known(x))
        #: Whether the `state_dict`s suffice, or at least may: nothing above the outermost has other state.
        self._stands_alone = wrappers.saves_itself(first_unknown)
        needs_no_actions = self._stands_alone and wrappers.saves_itself(env.unwrapped)
        self._limit = 0 if needs_no_actions or wrappers.is_nondeterministic(env) else limit
        self._saving_wrappers = [saver for saver in self._savers if saver is not env.unwrapped]
        self._first: Row | None = None
        self.lasting = wrappers.WrapperState(env, episodic=False)
        self._wrappers = wrappers.WrapperState(env, episodic=True) if self._stands_alone else self.lasting
        self._steps: list[tuple[Row, int | EllipsisType]] | None = None

    def begin(self, seed: int | list[int] | None = None) -> None:
        """Call this just before a reset, with its seed if it has one."""
        if seed is not None:
            self._seed = seed
        self._steps = [] if self._limit else None
        self._generator = self._generator_state() if seed is None and self._limit else None
        self._before = self.lasting.state_dict()
        # Before its first reset, a wrapper may not have its state yet.
        savers = self._saving_wrappers if self._first is not None else ()
        self._own_before = [copy.deepcopy(saver.state_dict()) for saver in savers]

    def note_first(self, inputs: Row) -> None:
        """Call this just after a reset, with what the policy is to act on."""
        if self._limit:
            self._first = _copied(inputs)

    def starts_alike(self, state: StateDict) -> bool:
        """Whether the latest reset gave what the saved episode began with."""
        return agrees(self._first or {}, state["first"])

    def check_calls_can_repeat(self, reset: Callable[[], Row]) -> None:
        """Call `reset`, which uses one seed, and refuse an env that is not plainly a simulator."""
        first = _copied(reset())
        if not self._savers and (wrappers.is_nondeterministic(self._env) or not agrees(reset(), first)):
            raise ConfigError(
                "call_envs: a seed does not decide this env's reset, so it may be a real machine, and the "
                "earlier calls are not repeated. Resume without them with env_replay_limit=0, or give the "
                "env a state_dict, or draw its randomness from np_random."
            )

    def record(self, actions: Row, index: int | EllipsisType) -> None:
        """Note that `actions[index]` was taken. The arrays must not change afterwards."""
        if self._steps is not None:
            self._steps.append((actions, index))
            if len(self._steps) > self._limit:
                self._steps = None

    def forget(self) -> None:
        """The env was brought here in another way than by the actions since its reset."""
        self._steps = None

    def state_dict(self) -> StateDict:
        """Plain data for restoring the env. It has `actions` or `own` as far as either is possible."""
        state: StateDict = {"wrappers": self._wrappers.state_dict(), "seed": self._seed}
        if self._steps is not None:
            keys = self._steps[0][0] if self._steps else ()
            actions = {key: np.stack([_numpy(row[key][i]) for row, i in self._steps]) for key in keys}
            state |= {"actions": actions, "generator": self._generator, "wrappers_before": self._before}
            state |= {"first": self._first, "own_before": self._own_before}
        if self._savers:
            own, *inner = (saver.state_dict() for saver in self._savers)
            state |= {"own": own, "inner": inner, "generator_now": self._generator_state()}
        return state

    def can_replay(self, state: StateDict) -> bool:
        """Whether this env, as it is configured now, may take the actions in `state` again."""
        return "actions" in state and self._limit > 0

    def can_load(self, state: StateDict) -> bool:
        """Whether `load` can restore this env from just after a reset."""
        return "own" in state and self._stands_alone

    def rewind(self, state: StateDict) -> None:
        """Put the env's generator and the wrappers where they were before the open episode's reset."""
        self.lasting.load_state_dict(state["wrappers_before"])
        for saver, own in reversed([*zip(self._saving_wrappers, state["own_before"], strict=False)]):
            saver.load_state_dict(copy.deepcopy(own))
        if state["generator"]:
            self._set_generator(state["generator"])

    def load(self, state: StateDict) -> None:
        """Give the wrappers, and whatever has a `state_dict`, the state that they had at the save."""
        self._wrappers.load_state_dict(state["wrappers"])
        if "own" in state:
            self._set_generator(state["generator_now"])
            for saver, own in reversed([*zip(self._savers, [state["own"], *state["inner"]], strict=False)]):
                saver.load_state_dict(own)

    @staticmethod
    def actions(state: StateDict) -> Iterator[Row]:
        """The saved actions, step by step, each with a leading dimension of 1."""
        leaves = state["actions"]
        for t in range(len(next(iter(leaves.values()), ()))):
            yield {key: value[t : t + 1] for key, value in leaves.items()}

    def _generator_state(self) -> Mapping[str, Any]:
        if isinstance(generator := self._env.unwrapped.np_random, np.random.RandomState):
            return generator.get_state(legacy=False)
        return generator.bit_generator.state

    def _set_generator(self, state: Any) -> None:
        if isinstance(generator := self._env.unwrapped.np_random, np.random.RandomState):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def _copied(inputs: Row) -> Row:
    return {key: np.array(_numpy(value)) for key, value in inputs.items()}


def agrees(row: Row, saved: Row) -> bool:
    """Whether `row` has every value in `saved`."""
    return all(key in row and np.array_equal(_numpy(row[key]), value) for key, value in saved.items())


def _numpy(value: np.ndarray | torch.Tensor) -> np.ndarray:
    return value.cpu().numpy() if isinstance(value, torch.Tensor) else value
