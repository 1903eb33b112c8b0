"""Inputs on which two forms of a policy are compared."""

import numpy as np
import torch

from lightning_rl.core.fields import MASK, STATE, Fields
from lightning_rl.policy.policy import Policy
from lightning_rl.specs import Key


def random_inputs(policy: Policy, rng: np.random.Generator, rows: int, spread: float) -> Fields:
    """Random inputs. Floats ignore their bounds, so that a large `spread` reaches every clip."""
    values: dict[Key, np.ndarray] = {}
    for key, leaf in policy.spec.observations.items():
        shape, (low, high) = (rows, *leaf.shape), np.clip(leaf.bounds(), -1e4, 1e4)
        is_float = leaf.dtype.startswith("float")
        drawn = rng.normal(0, spread, shape) if is_float else rng.integers(low, high + 1, shape)
        if moments := policy.normalizer.by_key.get(key):  # Where the agent has been.
            drawn = moments.shift.numpy() + drawn / moments.scale.numpy()
        values[key] = drawn.astype(leaf.dtype)
    if policy.spec.action_mask:
        masks = [
            np.eye(n)[rng.integers(n, size=rows)] + rng.integers(2, size=(rows, n))
            for n in policy.spec.action.choices
        ]
        values[MASK] = np.concatenate(masks, 1) > 0
    if policy.state_size:
        values[STATE] = rng.uniform(-1, 1, (rows, policy.state_size)).astype(np.float32)
    return {key: torch.from_numpy(value) for key, value in values.items()}
