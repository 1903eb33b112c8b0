"""Copying a policy into another agent's networks, whose head and bounds may differ."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.core.fields import MASK, observation_dtype
from lightning_rl.envs.codec import codec_of
from lightning_rl.errors import ConfigError
from lightning_rl.networks.builder import Actor
from lightning_rl.networks.heads import CategoricalHead, DeterministicHead, GaussianHead, TanhGaussianHead
from lightning_rl.networks.modes import Mode
from lightning_rl.networks.network import HeadActor
from lightning_rl.networks.values import QNetwork
from lightning_rl.policy.policy import Policy
from lightning_rl.policy.probing import random_inputs

#: How far below the mean of the known actions' scores a new action starts.
_UNTRIED = 3.0
_ROWS = 256


@torch.no_grad()
def copy_policy(old: Policy, new: Policy, *, spread: bool) -> list[str]:
    """Make `new` act as `old` does, or raise. Returns what was done, in words.

    Args:
        old: The policy to copy.
        new: One on the same device, with the same type of floats.
        spread: Whether a Gaussian's learnt standard deviation is copied too.
    """
    if codec_of(new.actor):  # Its spaces are of its own making, and may be wider than before.
        _load(new.actor, old.actor.state_dict())
        return ["the actor"]
    spec, is_box = new.spec, old.spec.action.is_box and new.spec.action.is_box
    may_hold_bounds = isinstance(new.actor, Actor) and not new.actor.normalizes
    if may_hold_bounds and old.spec.action != spec.action:
        raise ConfigError(f"its action is {old.spec.action} against {spec.action}, and the actor is yours.")
    lenient = dataclasses.replace(spec, action_mask=old.spec.action_mask and spec.action_mask)
    if is_box and old.spec.action.shape == spec.action.shape:
        lenient = dataclasses.replace(lenient, action=old.spec.action)
    if obstacle := old.spec.obstacle(lenient):
        raise ConfigError(f"its {obstacle} here.")
    theirs, ours = old.normalizer.by_key, new.normalizer.by_key
    observed = dict(spec.observation.arrays(("observation",)))  # Only critics read a global state.
    if (theirs.keys() ^ ours.keys()) & observed.keys():
        raise ConfigError("it does not normalise the same observations. Leave normalize_observations unset.")
    for key in (key for key in ours if key in theirs and theirs[key].mean.shape == ours[key].mean.shape):
        ours[key].load_state_dict(theirs[key].state_dict())
    done = ["the observation normaliser"] if new.normalizer.by_key else []
    if old.trunk or new.trunk:
        _load(new.trunk, old.trunk and old.trunk.state_dict())
        done.append("the shared encoder and any memory")
    if isinstance(old.actor, HeadActor | QNetwork) and isinstance(new.actor, HeadActor | QNetwork):
        done += _copy_actor(old, new, spread)
    else:
        state = old.actor.state_dict()
        if isinstance(old.actor, Actor) and isinstance(new.actor, Actor):
            # A critic with which an actor chooses among its samples is new, as all critics are.
            own = {key: value for key, value in new.actor.state_dict().items() if key.startswith("critic.")}
            kept = {key: value for key, value in state.items() if not key.startswith("critic.")}
            if len(kept) < len(state):
                _load(new.actor, own | kept)
                return [*done, "the actor, which acts differently without its critic"]
            state = own | state
        _load(new.actor, state)
        done.append("the actor")
    _compare(old, new)
    return done


def _other_networks(detail: str) -> ConfigError:
    return ConfigError(
        f"its networks are others: {detail}. Leave hidden, activation, actor, network, encoders, actor_keys, "
        "share_encoder and memory unset, so that they are taken from the file."
    )


def _load(module: nn.Module | None, state: Any) -> None:
    if module is None or state is None:
        raise _other_networks("only one of them has a shared encoder")
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise _other_networks(str(error).splitlines()[1].strip(" \t.")[:160]) from error


def _copy_actor(old: Policy, new: Policy, spread: bool) -> list[str]:
    before: Any = old.actor
    after: Any = new.actor
    state = before.network.state_dict()
    forms = [(type(a.head), a.head.size, getattr(a, "dueling", None)) for a in (before, after)]
    if forms[0] == forms[1] and old.spec.action == new.spec.action:
        _load(after.network, state)
        after.head.is_linear = getattr(before.head, "is_linear", False)
        if spread:
            for ours, theirs in zip(after.head.parameters(), before.head.parameters(), strict=True):
                ours.copy_(theirs)
        return ["the actor"]
    last = [name for name, layer in before.network.named_modules() if isinstance(layer, nn.Linear)]
    if not last:
        raise _other_networks("its network does not end in a linear layer")
    weight, bias = (f"{last[-1]}.{name}" for name in ("weight", "bias"))
    rows = torch.cat([state[weight], state[bias][:, None]], 1)
    if old.spec.action.is_box:
        rows, note = _box_rows(before.head, after.head, rows, spread)
    elif old.spec.action.kind == "Discrete":
        rows, note = _discrete_rows(old, new, rows)
    else:
        raise ConfigError(f"its action is {old.spec.action} against {new.spec.action} here.")
    _load(after.network, state | {weight: rows[:, :-1], bias: rows[:, -1]})
    return [f"the actor{note}"]


def _box_rows(before: Any, after: Any, rows: Tensor, spread: bool) -> tuple[Tensor, str]:
    """The last layer's `[outputs, features + 1]` for a new head over a Box."""
    kinds = (GaussianHead, TanhGaussianHead, DeterministicHead)
    if not (isinstance(before, kinds) and isinstance(after, kinds)):
        raise ConfigError(f"a {type(before).__name__} cannot become a {type(after).__name__}.")
    old, new = before.scale, after.scale
    mean, ratio = rows[: len(old.centre)].clone(), old.radius / new.radius
    is_moved = not (torch.equal(old.centre, new.centre) and torch.equal(old.radius, new.radius))
    if isinstance(before, GaussianHead) or before.is_linear:
        mean *= ratio[:, None]
        mean[:, -1] += (old.centre - new.centre) / new.radius
        after.is_linear = not isinstance(after, GaussianHead)
    elif is_moved or isinstance(after, GaussianHead):
        raise ConfigError(
            "its actions pass through tanh, so only SAC or TD3 with the same bounds would act alike. "
            "Record episodes with collect, and start from BC on those."
        )
    log_std = before.log_std + ratio.log() if isinstance(before, GaussianHead) else None
    if isinstance(after, GaussianHead) and spread and log_std is not None:
        after.log_std.copy_(log_std)
    if isinstance(after, TanhGaussianHead):
        fixed = torch.zeros_like(mean)
        fixed[:, -1] = -1.0 if log_std is None else log_std
        mean = torch.cat([mean, rows[len(mean) :] if isinstance(before, TanhGaussianHead) else fixed])
    return mean, ", with its actions now clipped at the new bounds" if is_moved else ""


def _discrete_rows(old: Policy, new: Policy, rows: Tensor) -> tuple[Tensor, str]:
    """The same for Discrete actions. The highest logit and the highest value choose alike."""
    for actor in (old.actor, new.actor):
        head: Any = actor.head
        if not (head.size == 1 if isinstance(actor, QNetwork) else isinstance(head, CategoricalHead)):
            raise ConfigError(f"a critic_head of {type(head).__name__} can only be copied to its like.")
    scores = rows[1:] if getattr(old.actor, "dueling", False) else rows
    wider = scores.mean(0).repeat(1 if new.spec.choose_from else new.spec.action.choices[0], 1)
    wider[:, -1] -= _UNTRIED
    first = int(old.spec.action.low[0] - new.spec.action.low[0])
    wider[first : first + len(scores)] = scores
    note = ", with the actions that it lacks ranked low" if len(wider) > len(scores) else ""
    return torch.cat([0 * wider[:1], wider]) if getattr(new.actor, "dueling", False) else wider, note


def _compare(old: Policy, new: Policy) -> None:
    inputs, chosen, scores = random_inputs(new, np.random.default_rng(0), _ROWS, 1.0), [], None
    if MASK in inputs and not new.spec.choose_from:
        inputs[MASK].fill_(True)
    floats = next(new.parameters()).dtype
    for policy in (old, new):
        arrays = policy.spec.observation.arrays(("observation",))
        held = {key: observation_dtype(leaf, floats) for key, leaf in arrays}
        own = {key: value.to(held.get(key, floats)) for key, value in inputs.items() if key != MASK}
        own |= {MASK: inputs[MASK]} if policy.spec.action_mask or policy.spec.choose_from else {}
        with Mode(policy, training=False):
            _, distribution, outputs = policy.decide(own, "exploit")
        chosen.append(outputs)
        if policy is old and old.spec.choose_from:
            scores = getattr(distribution, "logits", None)
    for key, leaf in new.spec.actions.items():
        actions = [each[key] for each in chosen]
        if leaf.is_box:
            for space in (old.spec.actions[key], leaf):
                bounds = [torch.from_numpy(bound).to(floats) for bound in space.bounds()]
                actions = [action.clamp(*bounds) for action in actions]
        if scores is not None:  # Rounding decides among equal items, which may be in most rows.
            first, second = (scores.gather(1, action[:, None])[:, 0] for action in actions)
            actions[1] = torch.where(torch.isclose(first, second, 1e-5, 1e-6), actions[0], actions[1])
        # Rounding may turn a near tie.
        if torch.isclose(actions[0].double(), actions[1].double(), 1e-3, 1e-3).double().mean() < 0.99:
            raise _other_networks("the copy acts differently")
