"""Trying a policy on made-up inputs."""

from collections.abc import Sequence

import numpy as np
import torch

from lightning_rl.core.fields import MASK, STATE, Fields, nest, observation_dtype
from lightning_rl.errors import ConfigError
from lightning_rl.networks.builder import Actor
from lightning_rl.networks.modes import Mode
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


@torch.no_grad()
def check_actor(policy: Policy, needs: Sequence[str], agent: str) -> None:
    """Refuse a user's actor that lacks what `agent` needs of it, or that gives other shapes."""
    actor, rows, floats = policy.actor, 3, torch.get_default_dtype()
    name = f"actor: {type(actor).__name__}"
    if not list(actor.parameters()):
        raise ConfigError(f"{name} has no parameters. Keep the layers that its build makes as attributes.")
    if "loss" in needs:
        needs = ["log_prob"] if getattr(type(actor), "loss") is Actor.loss else []  # noqa: B009
    inputs = random_inputs(policy, np.random.default_rng(0), rows, 1.0)
    inputs |= {
        key: inputs[key].to(observation_dtype(s, floats)) for key, s in policy.spec.observations.items()
    }
    with torch.random.fork_rng(devices=[]), Mode(policy, training=False):
        step = policy.read(inputs)[0]
        wanted = needs if policy.is_stateful else ["sample", "mode", *needs]
        distribution = actor(step) if wanted else None
        # Torch's own distributions have a `mode` that is no method.
        found = {need: getattr(distribution, need, None) for need in wanted}
        if missing := [need for need, part in found.items() if not callable(part)]:
            raise ConfigError(
                f"{name} gives a {type(distribution).__name__}, which lacks the method {missing[0]}() that "
                f"{agent} needs. Our heads, such as stochastic_head(networks.spec.action), give one that "
                "fits."
            )
        shapes = []
        for behaviour in ("exploit", "explore"):
            chosen = policy.forward(inputs, behaviour)
            for key, leaf in policy.spec.actions.items():
                shapes.append((".".join(key), chosen.get(key), (rows, *leaf.shape)))
        for method, arguments in (("log_prob", [nest(chosen).get("action")]), ("entropy", [])):
            if method in needs and all(getattr(value, "shape", ()) == shape for _, value, shape in shapes):
                shapes.append((method, getattr(distribution, method)(*arguments), (rows,)))
    for what, value, shape in shapes:
        if (given := getattr(value, "shape", ())) != shape:
            raise ConfigError(
                f"{name} gave {what} the shape {list(given)} for {rows} rows, not {list(shape)}."
            )
