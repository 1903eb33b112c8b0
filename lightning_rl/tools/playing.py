"""A saved agent in one env of its own, step by step."""

from collections.abc import Iterator
from typing import Any

from gymnasium import Env
from gymnasium.vector import VectorEnv

from lightning_rl.checkpoint import arguments, io
from lightning_rl.checkpoint.format import upgrade
from lightning_rl.core.names import Component, dotted, plain, revive
from lightning_rl.datamodule import RLDataModule
from lightning_rl.envs.codec import codec_of
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.wrappers import unscaled_rewards
from lightning_rl.errors import ConfigError
from lightning_rl.module import RLModule
from lightning_rl.tools.paths import PathLike
from lightning_rl.trainer.agent import agent_internals

_ENV_OPTIONS = ["env_kwargs", "wrappers", "action_mask", "choose_from", "action_repeat"]
_ENV_OPTIONS += ["agent_roles", "players"]


def saved_factory(ckpt_path: PathLike, env: Component | None) -> EnvFactory:
    """The factory of a checkpoint's env, or of `env` with the checkpoint's options for it."""
    data = upgrade(io.read(ckpt_path), ckpt_path)["data"]
    saved = data["init_args"]
    if data["class_path"] != dotted(RLDataModule):
        # What a subclass passed on counts. Where that is what it was given, the latter has kept its tuples.
        saved |= {name: value for name, value in data["settings"].items() if value != plain(saved.get(name))}
    wanted = [*_ENV_OPTIONS, *(["env", "vectorize"] if env is None else [])]
    saved["wrappers"] = arguments.without_recorders(saved.get("wrappers"))
    options = {name: revive(name, saved[name], arguments.KINDS) for name in wanted if saved.get(name)}
    if env is None and "env" not in options:
        raise ConfigError(f"env: {ckpt_path} does not say which env it is for. Pass it.")
    return EnvFactory.of({"env": env} | options)


def single_env(factory: EnvFactory, agent: RLModule, **env_kwargs: Any) -> Env:
    """One env that fits the agent."""
    if codec_of(agent.actor):
        raise ConfigError(f"The episodes of a {type(agent.actor).__name__} cannot be filmed or collected.")
    env = factory.single(**env_kwargs)
    if isinstance(env, VectorEnv):
        raise ConfigError("env gives a vector env, and a single one is needed here. Pass that.")
    agent_internals(agent).check_can_act(factory.spec_of(env))
    return env


def episode(
    agent: RLModule,
    env: Env,
    seed: int,
    max_steps: int,
    *,
    deterministic: bool = True,
    state: dict[str, Any] | None = None,
) -> Iterator[tuple[Any, ...]]:
    """Yield (action, observation, reward, terminated, truncated, info): the reset, then each step.

    `state` is the dictionary for `act`, if the caller wants to see it.
    """
    assert agent.spec
    if agent.role_team:
        raise ConfigError("A dataset holds the episodes of a single agent, and the checkpoint has several.")
    observation, info = env.reset(seed=seed)
    yield None, observation, 0.0, False, False, info
    state = {} if state is None else state
    for step in range(1, max_steps + 1):
        mask = info.get(agent.spec.action_mask) if agent.spec.action_mask else None
        if agent.spec.text_columns:  # An env takes their numbers.
            action = (
                agent_internals(agent).inference().numeric_action(observation, deterministic, mask, state)
            )
        else:
            action = agent.act(observation, deterministic=deterministic, action_mask=mask, state=state)
        with unscaled_rewards([env]):
            observation, reward, terminated, truncated, info = env.step(action)
        yield action, observation, reward, terminated, truncated or step == max_steps, info
        if terminated or truncated:
            return
