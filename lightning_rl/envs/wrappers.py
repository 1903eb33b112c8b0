"""The state that wrappers keep beside their env's."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers.utils import RunningMeanStd

from lightning_rl.core.aliases import StateDict
from lightning_rl.envs.adapted import AdaptedEnv
from lightning_rl.envs.repeat import ActionRepeat
from lightning_rl.envs.simulators import SelfResetting
from lightning_rl.errors import ConfigError

#: The attributes of Gymnasium's wrappers that outlast an episode.
_LASTING: dict[type, tuple[str, ...]] = {
    wrappers.NormalizeReward: ("return_rms", "discounted_reward"),
    wrappers.vector.NormalizeReward: ("return_rms", "accumulated_reward", "_prev_dones"),
}
#: Those that a reset renews.
_EPISODIC: dict[type, tuple[str, ...]] = {
    wrappers.TimeLimit: ("_elapsed_steps",),
    wrappers.TimeAwareObservation: ("timesteps",),
    wrappers.DelayObservation: ("observation_queue",),
    wrappers.FrameStackObservation: ("obs_queue", "padding_value"),
    wrappers.StickyAction: ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
}
_STATELESS = (
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    gym.ObservationWrapper,
    wrappers.vector.NormalizeObservation,
    gym.ActionWrapper,
    gym.RewardWrapper,
    ActionRepeat,
    SelfResetting,
)
_WRAPPERS = (gym.Wrapper, VectorWrapper, SelfResetting)
_REWARD_SCALERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)


def layers(env: Any) -> Iterator[Any]:
    """An env's wrappers, outermost first, then the env itself. After a `SyncVectorEnv` come its envs'."""
    yield env
    if isinstance(env, _WRAPPERS):
        yield from layers(env.env)
    elif isinstance(env, AdaptedEnv):
        yield env.env
        if env.env.unwrapped is not env.env:
            yield env.env.unwrapped
    elif isinstance(env, SyncVectorEnv):
        for inner in env.envs:
            yield from layers(inner)
    elif isinstance(env, VectorEnv) and env.unwrapped is not env:  # ManiSkill's is no `VectorWrapper`.
        yield env.unwrapped


def simulators(env: Any) -> list[Any]:
    """The objects under all the wrappers."""
    return [layer for layer in layers(env) if not isinstance(layer, _WRAPPERS)]


def _normalizes_observations(env: Any) -> bool:
    """Whether a wrapper is moving statistics of observations, which each copy of the env has for itself."""
    kinds = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
    return any(
        (isinstance(layer, kinds) and layer.update_running_mean)
        or (_hides(layer, "obs_rms") and any(layer.get_attr("update_running_mean")))
        for layer in layers(env)
    )


def _hides(layer: Any, attribute: str) -> bool:
    """Whether this is a vector env whose envs, in other processes, have the attribute."""
    return isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", attribute))


def check_normalizers(env: Any) -> None:
    """Refuse the normalising wrappers that evaluation, `act` and exports cannot be made right for."""
    if any(_hides(layer, "return_rms") for layer in layers(env)):
        raise ConfigError(
            "NormalizeReward within an AsyncVectorEnv would scale val/return and test/return. Leave it out, "
            "and set the agent's normalize_rewards."
        )
    if _normalizes_observations(env):
        raise ConfigError(
            "NormalizeObservation keeps statistics that evaluation, act and export would lack. Leave it out "
            "and set the agent's normalize_observations, or freeze it with update_running_mean=False."
        )


def changes_rewards(layer: Any) -> bool:
    """Whether this is one of Gymnasium's wrappers for rewards."""
    return isinstance(layer, (*_REWARD_SCALERS, gym.RewardWrapper, VectorRewardWrapper))


@contextlib.contextmanager
def unscaled_rewards(envs: Iterable[Any]) -> Iterator[None]:
    """Pass by `NormalizeReward`, and the wrappers that clip or change what it gives."""
    with contextlib.ExitStack() as undo:
        for layer in (layer for env in envs for layer in layers(env)):
            if changes_rewards(layer) and any(isinstance(inner, _REWARD_SCALERS) for inner in layers(layer)):
                layer.step = lambda action, env=layer.env: env.step(action)
                undo.callback(delattr, layer, "step")
        yield


def time_limit(env: Any) -> int:
    """A number of steps that no episode passes, by a `TimeLimit` or the env's spec; 0 if neither says."""
    timers = (layer for layer in layers(env) if isinstance(layer, wrappers.TimeLimit))
    limits: list[int | None] = [timer._max_episode_steps for timer in timers]  # noqa: SLF001
    for spec in _specs(env):
        limits += [spec.max_episode_steps, spec.kwargs.get("max_num_frames_per_episode")]
    return max(filter(None, limits), default=0)


def is_nondeterministic(env: Any) -> bool:
    """Whether the env's spec says that a seed does not decide its episodes."""
    return any(spec.nondeterministic for spec in _specs(env))


def _specs(env: Any) -> list[EnvSpec]:
    return [x.spec for x in simulators(env) if isinstance(getattr(x, "spec", None), EnvSpec)]


def saves_itself(layer: Any) -> bool:
    """Whether an env or wrapper has a `state_dict` of its own."""
    return hasattr(type(layer), "state_dict")


def is_known(layer: Any) -> bool:
    """Whether `WrapperState` has all the state of this wrapper."""
    return isinstance(layer, (*_STATELESS, *_LASTING, *_EPISODIC))


class WrapperState:
    """Takes and restores the state of Gymnasium's wrappers around an env, as plain data.

    Each is found by its class and its rank among that class, so that others may be added on a resume.
    """

    def __init__(self, env: Any, *, episodic: bool) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        counts: collections.Counter[str] = collections.Counter()
        for layer in reversed([*layers(env)]):
            for kind, attributes in (_LASTING | (_EPISODIC if episodic else {})).items():
                if isinstance(layer, kind):
                    counts[name := kind.__name__] += 1
                    present = (attribute for attribute in attributes if hasattr(layer, attribute))
                    self._places |= {f"{name}.{counts[name]}.{a}": (layer, a) for a in present}

    def state_dict(self) -> StateDict:
        """A copy of the state."""
        return {name: _plain(getattr(*place)) for name, place in self._places.items()}

    def load_state_dict(self, state: StateDict) -> None:
        """Undo `state_dict`, for the wrappers that it has."""
        for name in self._places.keys() & state.keys():
            now, saved = getattr(*self._places[name]), copy.deepcopy(state[name])
            if isinstance(now, RunningMeanStd):
                now.mean, now.var, now.count = saved
            else:
                is_queue = isinstance(now, collections.deque)
                setattr(*self._places[name], collections.deque(saved, now.maxlen) if is_queue else saved)


def _plain(value: Any) -> Any:
    if isinstance(value, RunningMeanStd):
        value = (value.mean, value.var, value.count)
    return copy.deepcopy(list(value) if isinstance(value, collections.deque) else value)
