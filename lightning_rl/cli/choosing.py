"""An agent and settings for a `fit` that names none. docs/cli.md lists the rules."""

import math
from typing import Any

from lightning_rl.specs import EnvSpec

#: Up to this budget, the frames are worth more than the time that replay takes.
_FEW_FRAMES = 300_000


def choose(
    spec: EnvSpec, num_envs: int | None, given: dict[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The agent's name, its arguments and those of the data.

    Args:
        spec: The spaces.
        num_envs: A rank's number of envs, or None if it is free to choose.
        given: The user's arguments for the data.
    """
    action, frames = spec.action, given["total_frames"]
    is_bounded = action.is_box and all(map(math.isfinite, (*action.low, *action.high)))
    has_images = any(leaf.is_image for leaf in spec.observations.values())
    model: dict[str, Any] = {"normalize_observations": "all"}
    if given.get("dataset") is not None and (given.get("env") is None or given.get("offline") is not False):
        fits = action.is_box or action.kind == "Discrete"
        return ("IQL", model | {"normalize_rewards": True}, {}) if fits else ("BC", model, {})
    if given.get("group_size"):
        return "GRPO", model, {}
    is_short = frames <= _FEW_FRAMES and not has_images
    needs_replay = given.get("dataset") is not None or given.get("hindsight")
    if is_bounded and (needs_replay or (is_short and (num_envs or 1) <= 16)):
        model |= {"hidden": [64, 64] if frames <= 50_000 else [128, 128], "lr": 2e-3, "tau": 0.02}
        model |= {"n_step": 1 if given.get("hindsight") else 3, "temperature": 0.1}
        data = {"updates_per_frame": 0.5, "learning_starts": min(1000, frames // 10), "batch_size": 128}
        data["frames_per_cycle"] = math.ceil(16 / (num_envs or 1)) * (num_envs or 1)
        return "SAC", model | {"extensions": ["CorrelatedNoise"]}, data
    if needs_replay and action.kind == "Discrete":
        return "DQN", model, {}
    model |= {"normalize_rewards": True, "lr": {"start": 2e-3 if is_short else 5e-4, "end": 0}}
    model |= {"gae_lambda": 0.9} if is_short else {}
    model |= {"share_encoder": True, "hidden": [], "entropy_coef": 0.01} if has_images else {}
    model |= {"log_std": -0.5} if action.is_box else {}
    envs = num_envs or 8
    cycle = envs * max(min(2048, frames // 40) // envs, 16)
    batch = max(min(cycle // 4, 256), cycle // 16)
    return "PPO", model, {"num_envs": envs, "frames_per_cycle": cycle, "batch_size": batch}
