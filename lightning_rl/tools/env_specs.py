"""An env as Gymnasium's `EnvSpec`, from which `gymnasium.make` can make it again."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec

from lightning_rl.core import credentials, names
from lightning_rl.envs.factory import ENV_KINDS, WRAPPER_KINDS, EnvFactory
from lightning_rl.envs.repeat import ActionRepeat


def spec_as_json(env: gym.Env, factory: EnvFactory) -> str:
    """Describe an env that `factory` has made. A `TypeError` says why Gymnasium could not make it again."""
    makers = [names.resolve_component("wrappers", wrapper, WRAPPER_KINDS) for wrapper in factory.wrappers]
    if factory.action_repeat > 1:
        makers.insert(0, functools.partial(ActionRepeat, times=factory.action_repeat, combined={}))
    # `env.spec` would lack the arguments of most wrappers, and would move a `TimeLimit` inside the others.
    outer: list[WrapperSpec] = []
    for entry, arguments in map(_entry, reversed(makers)):
        if not isinstance(env, gym.Wrapper) or entry != _entry(type(env))[0]:
            raise TypeError(f"{entry} is no wrapper class")
        outer.insert(0, WrapperSpec(type(env).__name__, entry, arguments))
        env = env.env
    spec = _inner_spec(env, factory)
    entry = _entry(spec.entry_point)[0] if callable(spec.entry_point) else str(spec.entry_point)
    wrappers = (*spec.additional_wrappers, *outer)
    spec = dataclasses.replace(spec, entry_point=entry, vector_entry_point=None, additional_wrappers=wrappers)
    return json.dumps(credentials.hide(json.loads(spec.to_json()), "env"))


def _inner_spec(env: Any, factory: EnvFactory) -> EnvSpec:
    own, name = env.spec, str(factory.env).rpartition(":")[2]
    if own and (factory.is_object or own.id.endswith(name) or own.name == name):
        return own
    if factory.is_object:
        raise TypeError("it was made already")
    # A function may have changed an env that it got from the registry, so the function is what is named.
    entry, bound = _entry(names.resolve_component("env", factory.env, ENV_KINDS))
    kwargs = bound | dict(factory.env_kwargs)
    env.unwrapped.spec = spec = EnvSpec(
        entry.partition(":")[2], entry, kwargs=kwargs, disable_env_checker=True
    )
    return dataclasses.replace(spec, additional_wrappers=env.spec.additional_wrappers)


def _entry(maker: Callable[..., object]) -> tuple[str, dict[str, Any]]:
    """The entry point of a class or function, and the arguments that are bound to it."""
    bare = getattr(maker, "func", maker)
    name = getattr(bare, "__name__", "")
    if getattr(sys.modules[bare.__module__], name, None) is not bare:
        raise TypeError(f"{bare} cannot be imported")
    return f"{bare.__module__}:{name}", getattr(maker, "keywords", {})
