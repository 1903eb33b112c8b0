"""Batched simulators that pose as one `gymnasium.Env`, as those of ManiSkill and Isaac Lab do."""

import importlib
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv

SingleEnv: TypeAlias = gym.Env[Any, Any]
AnyEnv: TypeAlias = SingleEnv | VectorEnv[Any, Any, Any]


class SelfResetting(VectorEnv[Any, Any, Any]):
    """An env with Isaac Lab's interface as a vector env. A process can have only one, so it is kept."""

    def __init__(self, env: SingleEnv) -> None:
        self.env = env
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            setattr(self, name, env.get_wrapper_attr(name))
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        config: Any = getattr(env.unwrapped, "cfg", None)
        if hasattr(config, "compute_final_obs"):
            config.compute_final_obs = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)


def as_vector_env(env: Any) -> Any:
    """A batched simulator as the vector env that it is. Any other env is returned as it is."""
    if not (isinstance(env, gym.Env) and env.has_wrapper_attr("single_action_space")):
        return env
    if any(kind.__module__.startswith("mani_skill.") for kind in type(env.unwrapped).__mro__):
        return importlib.import_module("mani_skill.vector.wrappers.gymnasium").ManiSkillVectorEnv(env)
    return SelfResetting(env) if env.has_wrapper_attr("num_envs") else env
