"""Going on from a checkpoint with other arguments: each change is applied, or refused by name.

Most arguments need nothing here, since nothing saved depends on them.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning_rl.checkpoint.limits import check_replay
from lightning_rl.core import credentials, names
from lightning_rl.errors import ConfigError

if TYPE_CHECKING:
    from lightning_rl.module import RLModule

#: For each argument that differs from the checkpoint's: its old value and its new one.
Changes = dict[str, tuple[Any, Any]]


def between(saved: Mapping[str, Any], now: Mapping[str, Any], part: str) -> Changes:
    """The changes from a checkpoint's entry for `model` or `data` to the arguments `now`."""
    before = credentials.hide(names.plain(saved["init_args"] | saved.get("settings", {})), part)
    now = credentials.hide(now, part)
    return {name: (old, now[name]) for name, old in before.items() if name in now and _differ(old, now[name])}


def _differ(old: Any, new: Any) -> bool:
    return bool(old != new and repr(old) != repr(new))  # NaN differs from itself.


def listing(changes: Changes) -> str:
    """The changes in words."""
    return "; ".join(f"{name} was {old} and is now {new}" for name, (old, new) in changes.items())


def reconcile(run: dict[str, Any], agent: "RLModule", changes: Changes) -> None:
    """Fit the state of each rank, in a checkpoint's `run` entry, to `changes` of the data and precision."""
    n_step = agent.all_needs().n_step
    for own in run["ranks"]:
        replay, joined = own["buffer"], own["postproc"].get("NStep.0", {"n": 1})
        stale: Changes = {"n_step": (joined["n"], n_step)} if joined["n"] != n_step else {}
        if joined.get("gamma", agent.gamma) != agent.gamma:
            stale["gamma"] = (joined["gamma"], agent.gamma)
        if changes.keys() & {"info_keys", "info_metrics"}:
            own["ended_episodes"] = []
        if "info_keys" in changes and {*changes["info_keys"][0]} != {*changes["info_keys"][1]}:
            stale["info_keys"] = changes["info_keys"]
        if changes.get("precision", ()).count("64-true"):
            stale["precision"] = changes["precision"]
        if replay:
            check_replay(replay)
            _reconcile_replay(replay, stale, changes)
        source = own["source"]
        in_flight = (source["arrangement"] or 0) > 0 and stale.keys() & {"info_keys", "precision"}
        if in_flight or changes.keys() & {"seed", "vectorize", "action_repeat", "players", "self_play"}:
            source["arrangement"] = None  # No run has this one, so the envs start anew.
        if stale:
            own["postproc"].pop("NStep.0", None)
        if "seed" in changes:
            own["random"] = own["sampler"] = None
        if replay and "dataset" not in own and changes.get("dataset", (None, None))[1]:
            _reconcile_replay(replay, {"dataset": changes["dataset"]}, {})


def _reconcile_replay(replay: dict[str, Any], stale: Changes, changes: Changes) -> None:
    if stale and replay["fields"]:
        raise ConfigError(
            f"{listing(stale)}, but the checkpoint's replay was stored for the old value. Keep that, or go "
            "on from a file without replay, such as best.ckpt."
        )
    old, new = changes.get("priority_alpha", (0, 0))
    if old and "masses" in replay:
        replay["masses"] = replay["masses"] ** (new / old)
