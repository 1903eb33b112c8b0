"""Reading the log folders of runs, and grouping those that differ only in their seed."""

import collections
import contextlib
import csv
import dataclasses
import functools
import itertools
import json
import os
import pathlib
import pprint
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import yaml

from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, suggestion
from lightning_rl.trainer.run_log import Curve, RunLog

# Options that do not change what is learnt.
_INCIDENTAL = ("test_episodes", "save_buffer", "buffer_dir", "frames_per_log", "roles")
# Those that may change when a run is made longer.
_FREE = ("total_frames", "frames_per_epoch", "seed")
_UNSET = "unset"
# The command's option. An agent of the user's may have an argument of the plain name.
_SCHEDULE = "--schedule"
#: The note of a log that has no session.json, such as that of a test.
_UNLINKED: dict[str, Any] = {"parent": None, "start": 0, "end": None, "precision": "32-true"}

Rows = list[dict[str, float]]


@dataclasses.dataclass(eq=False)
class Run:
    """A training run, joined over its resumes.

    Attributes:
        folder: Its latest log folder.
        options: Those that decide what it learns, other than its seed.
        log: Its metrics, and all of its arguments.
        frames, seconds, values: The curve of one metric, which is empty if that was never logged.
    """

    folder: pathlib.Path
    seed: int | None
    options: dict[str, Any]
    log: RunLog
    frames: np.ndarray = dataclasses.field(init=False)
    seconds: np.ndarray = dataclasses.field(init=False)
    values: np.ndarray = dataclasses.field(init=False)
    metric: dataclasses.InitVar[str | None] = None

    def __post_init__(self, metric: str | None) -> None:
        self.frames, self.values = self.log.curves.get(metric or "", Curve(np.empty(0), np.empty(0)))
        clock = self.log.curves["time/elapsed"]
        self.seconds = np.interp(self.frames, [0, *clock.frames], [0, *clock.values])

    @property
    def title(self) -> str:
        """Its agent and env."""
        env = self.options.get("env")
        if isinstance(env, dict):  # From Python, it may be a class or a function.
            env = env.get("class") or env.get("unstored")
        return " ".join(map(str, filter(None, [self.options.get("agent"), env])))

    def of(self, metric: str) -> "Run":
        """The same run, with the curve of this metric."""
        return Run(self.folder, self.seed, self.options, self.log, metric)


@dataclasses.dataclass(eq=False)
class _Session:
    """One log folder. A run has one for each time that it was started or resumed."""

    folder: pathlib.Path
    note: dict[str, Any]
    rows: Rows
    parent: "_Session | None" = None

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        return _options(self.folder) | {"precision": self.note["precision"]}

    def run_options(self) -> dict[str, Any]:
        """Its options. Under a schedule, they hold all of that, and the values that the run began with."""
        before = self.parent.run_options() if self.parent else self.options
        # A resume is given only the changes that are left.
        made = {
            frame: each for frame, each in before.get(_SCHEDULE, {}).items() if frame <= self.note["start"]
        }
        if not (schedule := made | self.options.get(_SCHEDULE, {})):
            return dict(self.options)
        changed = {
            name.replace(".init_args", "").split(".")[1] for each in schedule.values() for name in each
        }
        options = {name: value for name, value in self.options.items() if name not in changed}
        return (
            options
            | {name: value for name, value in before.items() if name in changed}
            | {_SCHEDULE: schedule}
        )

    @property
    def trained(self) -> Rows:
        return [row for row in self.rows if "time/elapsed" in row]

    @property
    def start(self) -> int:
        """The frame at which `history` begins."""
        return self.parent.start if self.parent else self.note["start"]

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
        follows = _SCHEDULE in ours and ours[_SCHEDULE] == theirs.get(_SCHEDULE)
        return child.note["start"] == self.note["end"] and (follows or ours == theirs)

    def is_repeated_by(self, later: "_Session") -> bool:
        """Whether it resumed a run, and was killed before it saved, so that `later` did the same again."""
        is_beside = self.folder.parent == later.folder.parent and self.folder.parent.name == "resumed"
        return is_beside and self.note["end"] is None and self.note["parent"] == later.note["parent"]


def _sessions(files: set[pathlib.Path]) -> list[_Session]:
    """The sessions that trained, each with its parent if that is among them."""

    def order(file: pathlib.Path) -> tuple[pathlib.Path, int]:
        resumed = file.parent.parent.name == "resumed"
        return (file.parents[2], int(file.parent.name.rpartition("_")[2])) if resumed else (file.parent, -1)

    named: dict[str, _Session] = {}
    for file in sorted(files, key=order):
        path = file.with_name("session.json")
        note: dict[str, Any] = _parsed(path, json.loads) or _UNLINKED
        named[note.get("name", str(file))] = _Session(file.parent, note, _rows(file, note["start"]))
    for session in named.values():
        parent = named.get(session.note["parent"])
        while parent and not parent.trained:
            parent = named.get(parent.note["parent"])
        session.parent = parent
        if parent and not session.trained:  # A finished run was resumed, and only tested again.
            parent.rows = parent.rows + session.rows
    return [session for session in named.values() if session.trained]


def read_runs(folders: Sequence[str | os.PathLike[str]], metric: str | None = None) -> list[Run]:
    """Every training run in or below the folders, with its curve of any `metric`."""
    files: set[pathlib.Path] = set()
    for folder in map(pathlib.Path, folders):
        if not folder.is_dir():
            raise ConfigError(f"{folder} is not a folder. Name that of a run, or one that holds runs.")
        files.update(folder.resolve().rglob("metrics.csv"))
    sessions = _sessions(files)
    continued = {child.parent for child in sessions if child.parent and child.parent.is_continued_by(child)}
    continued |= {session for session, later in itertools.pairwise(sessions) if session.is_repeated_by(later)}
    runs: list[Run] = []
    for session in (session for session in sessions if session not in continued):
        options, note, curves = session.run_options(), session.note, _curves(session.history())
        arguments = dict(session.options)
        with contextlib.suppress(ConfigError):  # A subclass may have put its own objects there.
            arguments |= _parsed(session.folder / "hparams.yaml")  # A config leaves out what is unset.
        reached = curves["step"].frames[-1] >= arguments.get("total_frames", np.inf)
        is_finished = note["end"] is not None or (note is _UNLINKED and bool(reached))
        log = RunLog(curves, arguments, note.get("facts", {}), session.start, is_finished)
        runs.append(Run(session.folder, options.pop("seed", None), options, log, metric))
    if not runs:
        raise ConfigError(
            f"No run has logged its training in {', '.join(map(str, folders))}. A run's folder, such as "
            "lightning_logs/version_0, holds a metrics.csv."
        )
    if metric is not None and metric not in (seen := {name for run in runs for name in run.log.curves}):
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


def _curves(rows: Rows) -> dict[str, Curve]:
    points: dict[str, dict[float, float]] = collections.defaultdict(dict)
    for row in rows:
        for name, value in row.items():
            points[name][row["step"]] = value
    return {name: Curve(*np.array(sorted(own.items())).T) for name, own in points.items()}


def _parsed(file: pathlib.Path, parse: Callable[[bytes], Any] = configs.parse) -> dict[str, Any]:
    """The mapping in a file, which is empty if there is no file."""
    try:
        return dict(parse(file.read_bytes()) or {}) if file.exists() else {}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(f"{file} is not as a run writes it: {' '.join(str(error).split())}.") from error


def _options(folder: pathlib.Path) -> dict[str, Any]:
    config = _parsed(folder / "config.yaml")
    if "class_path" in config.get("model", ()) and "init_args" in config["data"]:
        options = {"agent": config["model"]["class_path"].rpartition(".")[2]}
        options |= config["model"].get("init_args", {}) | config["data"]["init_args"]
    else:  # A run from Python, or from a command with classes of its own.
        options = _parsed(folder / "hparams.yaml")
    is_ours = "save_every_minutes" in config  # Only our command writes that.
    if is_ours and (schedule := config.get("schedule")):
        options[_SCHEDULE] = {configs.parse_option(str(key)): each for key, each in schedule.items()}
    return {name: value for name, value in options.items() if name not in _INCIDENTAL}


def group(runs: Sequence[Run], name: str = "") -> dict[str, list[Run]]:
    """Runs with equal options, under a label of their agent, env and what sets them apart.

    A `name` replaces the agent and the env, unless it takes those to tell the runs apart.

    Runs that share a seed are no independent samples, so they are kept apart, and named by their folders.
    """
    alike = collections.defaultdict(list)
    for run in runs:
        alike[pprint.pformat(run.options)].append(run)

    labelled: dict[str, list[Run]] = {}
    needs_title = not name or len({run.title for run in runs}) > 1
    for members in alike.values():
        ours, title = members[0].options, members[0].title
        rivals = [run.options for run in runs if run.title == title]
        keys = dict.fromkeys(key for options in rivals for key in options)
        differing = [k for k in keys if len({pprint.pformat(r.get(k, _UNSET)) for r in rivals}) > 1]
        words = [name, title if needs_title else "", *(f"{key}={ours.get(key, _UNSET)}" for key in differing)]
        root = os.path.commonpath([run.folder for run in members])
        for folder, part in _with_distinct_seeds(members, pathlib.Path(root)).items():
            label = " ".join(filter(None, words)) or "run"
            label += "" if str(folder) == root else f" in {folder.relative_to(root).as_posix()}"
            labelled[f"{label} ({len(labelled) + 1})" if label in labelled else label] = part  # 1 and "1".
    return labelled


def _with_distinct_seeds(runs: list[Run], folder: pathlib.Path) -> dict[pathlib.Path, list[Run]]:
    """The runs of `folder`, divided among the folders below it as far as needed for no seed to repeat."""
    # An attempt that was given up and started again beside it does not divide the others.
    done = {(run.folder.parent, run.seed) for run in runs if run.log.is_finished}
    given_up = [run for run in runs if not run.log.is_finished and (run.folder.parent, run.seed) in done]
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
