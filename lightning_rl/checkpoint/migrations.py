"""Bringing checkpoints of older formats up to date. No other code knows of those."""

from collections.abc import Callable, Collection
from typing import Any

from lightning_rl.errors import ConfigError


def _to_format_2(checkpoint: dict[str, Any], section: dict[str, Any]) -> None:
    # The command stored every default as if it had been given, and now a given value counts as set.
    agent, data = section["agent"]["init_args"], section["data"]["init_args"]
    for name, default in (("env_replay_limit", 100_000), ("eval_max_steps", 10_000)):
        if data.get(name) == default:
            del data[name]
    if "lr" in agent and isinstance(optimizer := agent.get("optimizer"), dict) and "lr" in optimizer:
        agent["lr"] = (
            section["agent"].get("settings", agent).get("lr", agent["lr"])
        )  # The rate that was used.
        agent["optimizer"] = {key: value for key, value in optimizer.items() if key != "lr"}
    if data.get("env") is None and data.get("dataset") is not None:
        share = 0.3 if data.get("held_out") is None else data["held_out"]
        checkpoint["state_dict"]["_extra_state"] |= {"spec_is_inferred": True, "split": {"share": share}}
    # best.ckpt is validated again, so its old score is not needed.
    for key in [key for key in checkpoint.get("callbacks") or () if key.startswith("_Best{")]:
        del checkpoint["callbacks"][key]


#: `MIGRATIONS[n]` changes a checkpoint of format n and our section of it, in place, into format n + 1.
MIGRATIONS: dict[int, Callable[[dict[str, Any], dict[str, Any]], None]] = {1: _to_format_2}
#: In place of the fingerprint of a dataset, in a file that had none.
UNKNOWN = "unknown"


def outline_by_order(
    outline: dict[str, Any], settings: Collection[str], saved: dict[str, Any]
) -> dict[str, Any]:
    """The outline of an optimizer, for a file that had none. This part of the migration needs the networks.

    Args:
        outline: That of this run's optimizer, with the parameters in the order of its objective.
        settings: The keys of its groups.
        saved: The file's state of the optimizer.
    """
    if not saved["param_groups"][0].keys() <= {*settings, "param_names"}:
        return outline | {"class": "another optimizer"}
    if (size := sum(len(group["params"]) for group in saved["param_groups"])) != len(outline["parameters"]):
        raise ConfigError(
            f"The checkpoint's optimizer trained {size} parameters, and this run's has "
            f"{len(outline['parameters'])}. Freeze the same parts, and keep learn_temperature as it was."
        )
    return outline
