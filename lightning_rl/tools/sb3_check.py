"""The actions that Stable-Baselines3 would take, from its own tensors, beside those of the converted agent.

It shares no code with the conversion, so that a mistake there is not made here too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_rl.errors import RunError
from lightning_rl.module import RLModule
from lightning_rl.policy.probing import random_inputs
from lightning_rl.specs import Space

_ROWS = 128
_ACTING = ("mlp_extractor.policy_net.", "action_net.", "actor.latent_pi.", "actor.mu.", "q_net.q_net.")


def check(
    agent: RLModule,
    weights: Mapping[str, Tensor],
    activation: str,
    statistics: Mapping[str, Any],
    divisor: float,
) -> None:
    """Raise unless `act` gives the source's actions, on usual and on extreme observations.

    Args:
        agent: The converted agent.
        weights: The source's policy.pth.
        activation: The name of its activation in `torch.nn`.
        statistics: VecNormalize's `mean`, `var`, `clip_obs` and `epsilon`, if it was used.
        divisor: What the source divides its observations by.
    """
    spec, rng = agent.policy.spec, np.random.default_rng(0)
    acting = (key for key in weights if key.startswith(_ACTING) and key.endswith("weight"))
    layers = [key.removesuffix("weight") for key in acting]
    for spread in (1.0, 30.0):
        seen = random_inputs(agent.policy, rng, _ROWS, spread)[("observation",)]
        x = _features(seen, spec.observation, statistics) / divisor
        for name in layers:
            x = x @ weights[f"{name}weight"].double().T + weights[f"{name}bias"]
            x = x if name == layers[-1] else getattr(nn, activation)()(x)
        theirs = _actions(x, spec.action, is_squashed=layers[-1].startswith("actor."))
        ours = np.reshape([agent.act(row) for row in seen.numpy()], theirs.shape)
        low, high = spec.action.bounds()
        tolerance = 1e-3 * (high - low).ravel() if spec.action.is_box else 0
        share = (abs(ours - theirs) <= tolerance).all(1).mean()
        if share < 0.98:  # Rounding may turn a near tie.
            raise RunError(
                f"The converted agent differs from the model on {1 - share:.0%} of random observations, so "
                "nothing was written."
            )


def _features(seen: Tensor, space: Space, statistics: Mapping[str, Any]) -> Tensor:
    if space.kind in ("Discrete", "MultiDiscrete"):
        columns = zip(seen.reshape(_ROWS, -1).long().T, space.choices, strict=True)
        return torch.cat([functional.one_hot(column, n) for column, n in columns], 1).double()
    if statistics:
        seen = (seen - statistics["mean"]) / (statistics["var"] + statistics["epsilon"]).sqrt()
        seen = seen.clamp(-statistics["clip_obs"], statistics["clip_obs"])
    return seen.reshape(_ROWS, -1).double()


def _actions(outputs: Tensor, space: Space, *, is_squashed: bool) -> np.ndarray:
    """`[rows, numbers in an action]`."""
    if space.kind == "MultiBinary":
        return (outputs > 0).long().numpy()
    if not space.is_box:
        return torch.stack([part.argmax(1) for part in outputs.split(space.choices, 1)], 1).numpy()
    low, high = (bound.ravel() for bound in space.bounds())
    actions = low + (outputs.tanh().numpy() + 1) / 2 * (high - low) if is_squashed else outputs.numpy()
    actions = actions.clip(low, high)
    return actions if space.dtype.startswith("float") else actions.round()
