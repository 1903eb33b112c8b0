"""Reading the log folders of runs, and grouping those that differ only in their seed."""

import collections
import csv
import dataclasses
import json
import os
import pathlib
import pprint
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, suggestion

# Options that do not change what is learnt.
_INCIDENTAL = ("test_episodes", "save_buffer", "buffer_dir", "frames_per_log", "roles")
# Those that may change when a run is made longer.
_FREE = ("total_frames", "frames_per_epoch", "seed")
_UNSET = "unset"
#: The note of a log that has no session.json, such as that of a test.
_UNLINKED: dict[str, Any] = {"parent": None, "start": 0, "end": None, "precision": "32-true"}

Rows = list[dict[str, float]]


@dataclasses.dataclass(eq=False)
class Run:
    """One metric's curve, which is empty if it was never logged, and the run that it is from."""

    folder: pathlib.Path
    is_finished: bool
    seed: int | None
    options: dict[str, Any]
    frames: np.ndarray
    seconds: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(eq=False)
class _Session:
    """One log folder. A run has one for each time that it was started or resumed."""

    folder: pathlib.Path
    note: dict[str, Any]
    rows: Rows
    options: dict[str, Any]
    parent: "_Session | None" = None

    @property
    def trained(self) -> Rows:
        return [row for row in self.rows if "time/elapsed" in row]

    def history(self) -> Rows:
        """Its rows, after those of the sessions that led to it."""
        if self.parent is None:
            return self.rows
        # What a killed run logged after its last checkpoint has been done again.
        return [row for row in self.parent.history() if row["step"] <= self.note["start"]] + self.rows

    def is_continued_by(self, child: "_Session") -> bool:
        """Whether `child` is the same run, and not a branch of one that is complete in itself."""
        if self.note["end"] is None or child.folder.parent.name == "resumed":
            return True
        ours, theirs = ({k: v for k, v in s.options.items() if k not in _FREE} for s in (self, child))
        return child.note["start"] == self.note["end"] and ours == theirs


def _sessions(files: set[pathlib.Path]) -> list[_Session]:
    """The sessions that trained, each with its parent if that is among them."""

    def order(file: pathlib.Path) -> tuple[pathlib.Path, int]:
        resumed = file.parent.parent.name == "resumed"
        return (file.parents[2], int(file.parent.name.rpartition("_")[2])) if resumed else (file.parent, -1)

    named: dict[str, _Session] = {}
    for file in sorted(files, key=order):
        path = file.with_name("session.json")
        note: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else _UNLINKED
        options = _options(file.parent) | {"precision": note["precision"]}
        named[note.get("name", str(file))] = _Session(file.parent, note, _rows(file, note["start"]), options)
    for session in named.values():
        parent = named.get(session.note["parent"])
        while parent and not parent.trained:
            parent = named.get(parent.note["parent"])
        session.parent = parent
        if parent and not session.trained:  # A finished run was resumed, and only tested again.
            parent.rows = parent.rows + session.rows
    return [session for session in named.values() if session.trained]


def read_runs(folders: Sequence[str | pathlib.Path], metric: str) -> list[Run]:
    """Every training run in or below the folders, with its curve of `metric`."""
    files: set[pathlib.Path] = set()
    for folder in map(pathlib.Path, folders):
        if not folder.is_dir():
            raise ConfigError(f"runs: {folder} is not a folder.")
        files.update(folder.resolve().rglob("metrics.csv"))
    sessions = _sessions(files)
    continued = {child.parent for child in sessions if child.parent and child.parent.is_continued_by(child)}
    runs: list[Run] = []
    seen: set[str] = set()
    for session in (session for session in sessions if session not in continued):
        rows = session.history()
        seen.update(name for row in rows for name in row)
        points, clock = (_column(rows, name) for name in (metric, "time/elapsed"))
        seconds = np.interp(list(points), [0, *clock], [0, *clock.values()])
        options, curve = dict(session.options), (np.array([*points]), seconds, np.array([*points.values()]))
        is_finished = session.note["end"] is not None
        runs.append(Run(session.folder, is_finished, options.pop("seed", None), options, *curve))
    if metric not in seen:
        raise ConfigError(f"No training run there has logged {metric}.{suggestion(metric, seen)}")
    return runs


def _rows(file: pathlib.Path, reached: float) -> Rows:
    """The rows of a session that started at the frame `reached`, in the order of their frames."""
    lines = file.read_text("utf-8-sig").splitlines(keepends=True)
    whole = [line for line in lines if line.endswith("\n")]  # A run may be writing the last.
    try:
        rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(whole)]
        for row in rows:
            if "time/elapsed" in row:
                reached = row["step"]
            elif any(name.startswith("test/") for name in row):
                # A test is logged at its checkpoint's frame, but it took the whole run to choose that one.
                row["step"] = reached
        return sorted(filter(None, rows), key=lambda row: row["step"])
    except (ValueError, TypeError, KeyError) as error:
        raise ConfigError(f"{file} is not as a run writes it: {error!r}.") from error


def _column(rows: Rows, name: str) -> dict[float, float]:
    return dict(sorted({row["step"]: row[name] for row in rows if name in row}.items()))


def _options(folder: pathlib.Path) -> dict[str, Any]:
    file = folder / "config.yaml"
    config = configs.parse(file.read_bytes()) if file.exists() else {}
    if "class_path" in config.get("model", ()) and "init_args" in config["data"]:
        options = {"agent": config["model"]["class_path"].rpartition(".")[2]}
        options |= config["model"].get("init_args", {}) | config["data"]["init_args"]
    else:  # A run from Python, or from a command with classes of its own.
        file = folder / "hparams.yaml"
        options = (configs.parse(file.read_bytes()) if file.exists() else None) or {}
    return {name: value for name, value in options.items() if name not in _INCIDENTAL}


def group(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Runs with equal options, under a label of their agent, env and what sets them apart.

    Runs that share a seed are no independent samples, so they are kept apart, and named by their folders.
    """
    alike = collections.defaultdict(list)
    for run in runs:
        alike[pprint.pformat(run.options)].append(run)

    def title(run: Run) -> str:
        return " ".join(str(run.options[name]) for name in ("agent", "env") if name in run.options)

    labelled: dict[str, list[Run]] = {}
    for members in alike.values():
        ours = members[0].options
        rivals = [run.options for run in runs if title(run) == title(members[0])]
        keys = dict.fromkeys(key for options in rivals for key in options)
        differing = [k for k in keys if len({pprint.pformat(r.get(k, _UNSET)) for r in rivals}) > 1]
        words = [title(members[0]), *(f"{key}={ours.get(key, _UNSET)}" for key in differing)]
        root = os.path.commonpath([run.folder for run in members])
        for folder, part in _with_distinct_seeds(members, pathlib.Path(root)).items():
            label = " ".join(words).strip() or "run"
            label += "" if str(folder) == root else f" in {folder.relative_to(root).as_posix()}"
            labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = part  # 1 and "1".
    return labelled


def _with_distinct_seeds(runs: list[Run], folder: pathlib.Path) -> dict[pathlib.Path, list[Run]]:
    """The runs of `folder`, divided among the folders below it as far as needed for no seed to repeat."""
    # An attempt that was given up and started again beside it does not divide the others.
    done = {(run.folder.parent, run.seed) for run in runs if run.is_finished}
    given_up = [run for run in runs if not run.is_finished and (run.folder.parent, run.seed) in done]
    rest, parts = [run for run in runs if run not in given_up], {}
    if len({run.seed for run in rest}) == len(rest):
        parts[folder] = rest
    else:
        below = collections.defaultdict(list)
        for run in rest:
            below[folder.joinpath(*run.folder.relative_to(folder).parts[:1])].append(run)
        for inner, own in below.items():
            parts |= _with_distinct_seeds(own, inner)
    return parts | {run.folder: [run] for run in given_up}
