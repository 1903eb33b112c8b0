"""Bringing checkpoints of older formats up to date. No other code knows of those."""

from collections.abc import Callable
from typing import Any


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
