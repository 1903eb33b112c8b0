"""An agent's part of a checkpoint: our section, the spaces beside the weights, and loading both."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from lightning_rl.checkpoint import arguments, changes
from lightning_rl.checkpoint.format import SECTION, VERSION, pack, pack_weights
from lightning_rl.core import credentials
from lightning_rl.core.aliases import Checkpoint, StateDict
from lightning_rl.errors import ConfigError
from lightning_rl.networks.frozen import separate_differing
from lightning_rl.networks.pretrained import models_from
from lightning_rl.schedules import Scheduled
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer import adjustments
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.data import DataInternals
from lightning_rl.trainer.fit import Fit
from lightning_rl.trainer.reporting import log_settings

Result = TypeVar("Result")
_LIGHTNINGS = ("optimizer_states", "lr_schedulers", "callbacks", "current_model_state", "averaging_state")


def save(checkpoint: Checkpoint, agent: AgentInternals, data: DataInternals, fit: Fit | None) -> None:
    """Add our section, and leave nothing that is tied to a device or needs pickle."""
    section = checkpoint[SECTION] = checkpoint.get(SECTION, {}) | {"version": VERSION}
    section["agent"] = _record(agent.module, agent.settings, "model")
    section["data"] = _record(data.module, data.all_settings(), "data")
    section["session"] = fit and fit.session and fit.session.name
    section["precision"] = agent.module.trainer.precision
    section["resolved"] = data.resolved_arguments() | {"seed": data.settings.seed}
    # A weights-only save has no optimizer state, and gets no replay or env state either.
    if fit and fit.has_started and "optimizer_states" in checkpoint:
        fit.save(checkpoint)
    checkpoint[agent.module.CHECKPOINT_HYPER_PARAMS_KEY] = section["agent"]["init_args"]
    checkpoint.pop(data.module.CHECKPOINT_HYPER_PARAMS_KEY, None)
    adjustments.save_averages(agent.module, checkpoint)
    # Layers such as batch norm note their version on the state dictionary, so that one stays.
    checkpoint["state_dict"].update(pack_weights(checkpoint["state_dict"]))
    checkpoint |= {key: pack(checkpoint[key], key) for key in _LIGHTNINGS if key in checkpoint}


def _record(module: Any, settings: Mapping[str, Any], part: str) -> dict[str, Any]:
    """Its class and arguments, without credentials. `part` is what a config calls it."""
    record = arguments.record(module) | {"settings": settings}
    return record | {key: credentials.hide(record[key], part) for key in ("init_args", "settings")}


def adopt(checkpoint: Checkpoint, agent: AgentInternals, data: DataInternals, fit: Fit | None) -> None:
    """Before a Trainer loads the weights: take over the checkpoint's spaces, held-out episodes and seed."""
    extra, own = checkpoint["state_dict"]["_extra_state"], agent.agent.spec
    if fit and agent.agent.is_warm and not extra["is_warm"]:
        raise ConfigError("init_from starts a new run, and ckpt_path goes on with another. Give only one.")
    spec, is_inferred = EnvSpec.from_dict(extra["spec"]), extra["spec_is_inferred"]
    may_differ = not fit or (is_inferred and data.inputs.has_spaces)
    if may_differ and own and own.difference(spec) and data.serves(agent, spec, is_inferred):
        agent.assign(spec=None)  # Loading builds the networks anew.
    data.divide(extra["split"], resumes=bool(fit))
    data.adopt_seed(checkpoint[SECTION]["resolved"]["seed"])
    log_settings(agent.module, data.module, data.all_settings())
    if fit:
        fit.resume(checkpoint)


def extra_state(agent: AgentInternals) -> StateDict:
    """What is kept with the weights: the spaces, the frame count, and where the agent came from."""
    own = agent.agent
    return {
        "spec": own.spec and own.spec.to_dict(),
        "frames": own.frames,
        "float64": own.lr.value.dtype == torch.float64,
        "is_warm": own.is_warm,
        "spec_is_inferred": agent.spec_is_inferred,
        "split": agent.dataset_split,
        "is_linear": getattr(_head(agent), "is_linear", False),
    }


def set_extra_state(agent: AgentInternals, state: StateDict) -> None:
    """Undo `extra_state`."""
    agent.assign(frames=state["frames"], is_warm=state["is_warm"])
    agent.spec_is_inferred, agent.dataset_split = state["spec_is_inferred"], state["split"]
    if hasattr(head := _head(agent), "is_linear"):
        head.is_linear = state["is_linear"]


def _head(agent: AgentInternals) -> Any:
    return agent.agent.spec and getattr(agent.agent.policy.actor, "head", None)


def load_weights(
    agent: AgentInternals,
    state: Mapping[str, Any],
    saved: Mapping[str, Any] | None,
    load: Callable[[], Result],
) -> Result:
    """Build any missing networks, `load` their weights, and let our arguments prevail over the saved ones.

    Args:
        agent: Whose weights they are.
        state: The weights. Without their `extra_state`, the agent must have its networks.
        saved: Our section of the checkpoint that they come from, if they come from one.
        load: Loads them.
    """
    own, module, extra = agent.agent, agent.module, state.get("_extra_state", {})
    spec = EnvSpec.from_dict(extra["spec"]) if extra else agent.spec
    changed = changes.between(saved["agent"], agent.settings, "model") if saved else {}
    agent.warm_start, was_built = None, own.spec is not None
    try:
        with torch.random.fork_rng(devices=[]), models_from(lambda: state):
            agent.build_for(spec)
        if not was_built:
            module.to(module.device, torch.float64 if extra["float64"] else module.dtype)
        separate_differing(module, state)
        try:
            result = load()
        except RuntimeError as error:
            if not str(error).startswith("Error(s) in loading state_dict"):
                raise
            detail = str(error).splitlines()[1].strip()[:200]
            raise ConfigError(f"model: the saved weights are of other networks. {detail}") from error
    except ConfigError as error:
        if not changed or not str(error).startswith("model:"):
            raise
        raise ConfigError(f"{error} ({changes.listing(changed)}.)") from error
    for schedule in own.own_modules():
        if saved and isinstance(schedule, Scheduled) and schedule.name in changed:
            schedule.seek(own.frames, saved["data"]["settings"].get("total_frames") or max(own.frames, 1))
    with torch.no_grad():
        for member in agent.members.values():
            member.agent.reconfigure(changed.keys())
    return result
