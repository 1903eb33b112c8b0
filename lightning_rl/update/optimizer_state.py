"""Fitting saved optimizer state to the optimizers of a resumed run, by the names of their parameters."""

import copy
import warnings
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from lightning_rl.checkpoint import folder
from lightning_rl.checkpoint.format import pack
from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError
from lightning_rl.update.matching import parameters_of

#: In a parameter group that follows one of the agent's schedules: the last `lr` that it was given.
FOLLOWED = "scheduled_lr"
_NOT_SETTINGS = ("params", "param_names", FOLLOWED)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of each group's hyper-parameters."""
    groups = optimizer.param_groups
    return [{k: copy.deepcopy(v) for k, v in group.items() if k not in _NOT_SETTINGS} for group in groups]


def outline(agent: nn.Module, optimizer: Optimizer, configured: list[dict[str, Any]]) -> dict[str, Any]:
    """What `align` needs beside the optimizer's state. `configured` is `settings_of` it when it was new."""
    names = {parameter: name for name, parameter in agent.named_parameters()}
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    parameters = [names.get(parameter, f"#{index}") for index, parameter in enumerate(held)]
    return {"class": type(optimizer).__name__, "parameters": parameters, "configured": configured}


def align(
    agent: nn.Module,
    optimizer: Optimizer,
    configured: list[dict[str, Any]],
    saved: StateDict,
    before: dict[str, Any],
    *,
    scheduled: bool,
) -> dict[str, Any]:
    """A state dictionary that `optimizer` can load, after it is given what was added in the saved run.

    A setting goes on from its saved value, unless this run configures it otherwise than the saved one did.

    Args:
        agent: The owner of the parameters.
        optimizer: The new optimizer.
        configured: `settings_of` it when it was new.
        saved: The old optimizer's state dictionary.
        before: The old optimizer's `outline`. Settings that it lacks are the new ones.
        scheduled: Whether a scheduler, whose state holds the old settings, is to be restored too.
    """
    if before["class"] != type(optimizer).__name__:
        warnings.warn(
            f"optimizer: the checkpoint holds the state of {before['class']}, so "
            f"{type(optimizer).__name__} starts afresh.",
            stacklevel=1,
        )
        return optimizer.state_dict()
    parameters, old_names = dict(agent.named_parameters()), before["parameters"]
    for index, old in enumerate(saved["param_groups"]):
        held = {*outline(agent, optimizer, configured)["parameters"]}
        added = [parameters[n] for i in old["params"] if (n := old_names[i]) in parameters and n not in held]
        values = {key: value for key, value in old.items() if key not in ("params", "param_names")}
        if values.get("lr") == values.get(FOLLOWED, ()):  # The schedule that this run has will set it.
            del values["lr"], values[FOLLOWED]
        places = [group.get("name", i) for i, group in enumerate(optimizer.param_groups)]
        if (place := old.get("name", index)) in places:
            group = optimizer.param_groups[at := places.index(place)]
            group["params"] = [*group["params"], *added]
            if index < len(before["configured"]) and at < len(configured):
                values = _unchanged(values, before["configured"][index], configured[at], scheduled)
            group.update(values if before["configured"] else {})
        elif added:
            optimizer.add_param_group(values | {"params": added})
    moments = {old_names[index]: state for index, state in saved["state"].items()}
    names = enumerate(outline(agent, optimizer, configured)["parameters"])
    state = {index: moments[name] for index, name in names if name in moments}
    return optimizer.state_dict() | {"state": state}


def sharded_for(optimizer: Optimizer, state: StateDict) -> StateDict:
    """This rank's shards of the `state` of a state dictionary that fits the optimizer, read into memory."""
    parameters = parameters_of(optimizer)
    # A name begins with the index of its parameter.
    return folder.placed(state, lambda name: parameters[int(name.partition(".")[0])], copy=True)


def _unchanged(values: dict[str, Any], old: dict[str, Any], new: dict[str, Any], scheduled: bool) -> Any:
    changed = [key for key in new if key in old and not np.array_equal(old[key], pack(new[key]))]
    if scheduled and (stuck := {"lr", "initial_lr"}.intersection(changed)):
        key = min(stuck)
        raise ConfigError(
            f"lr: the checkpoint's scheduler goes on from a rate of {old[key]}, and cannot take {new[key]}. "
            "Resume with the old rate, or start anew from the weights."
        )
    return {key: value for key, value in values.items() if key not in changed}
