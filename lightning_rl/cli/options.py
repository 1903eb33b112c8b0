"""Merging a checkpoint's arguments, config files and the command line, for the parser to check.

jsonargparse cannot do this for `model` and `data`. It would import whatever a checkpoint names, does not
say which values the user wrote, and replaces a mapping where a later file should add to it.
"""

import collections
import copy
import dataclasses
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from lightning.pytorch.utilities import rank_zero_info

from lightning_rl.checkpoint import io
from lightning_rl.checkpoint.arguments import without_recorders
from lightning_rl.checkpoint.format import SECTION, upgrade
from lightning_rl.cli import presets, schedule
from lightning_rl.cli.choosing import choose
from lightning_rl.cli.parts import Part
from lightning_rl.core import configs, credentials, names
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError
from lightning_rl.module import RLModule
from lightning_rl.trainer.data import data_internals

BASES: dict[str, type[names.RecordsArguments]] = {"model": RLModule, "data": RLDataModule}
#: The Trainer's options that a resumed run inherits. Hardware and stopping limits are left out.
INHERITED = ("deterministic", "check_val_every_n_epoch", "val_check_interval", "limit_val_batches")
_FLAG_OF_ENDING = {".yaml": "--config", ".yml": "--config", ".json": "--config", ".ckpt": "--ckpt_path"}


class _Option(NamedTuple):
    path: list[str]
    value: Any
    from_file: bool


@dataclasses.dataclass
class Merged:
    """A command's options, once all their sources are joined.

    Attributes:
        argv: The words for the parser.
        parts: `model` and `data`; none if the command asks for help.
        ckpt_path: The checkpoint that they started from, if any.
        coming: The changes of `--schedule` that the run has yet to reach.
    """

    argv: list[str]
    parts: dict[str, Part] = dataclasses.field(default_factory=dict)
    ckpt_path: str | None = None
    coming: schedule.Changes = dataclasses.field(default_factory=dict)


def merge(words: list[str], empty: Sequence[Part] = (), *, trains: bool = True) -> Merged:
    """Join a command's words, starting from `empty` parts.

    If it `trains`, an agent is picked where none is named. If not, no file starts a recorder.
    """
    argv, options = _read(words)
    if any(word in ("-h", "--help") or word.endswith(".help") for word in argv):
        return Merged(argv)
    parts = {name: Part(name, base) for name, base in BASES.items()} | {part.name: part for part in empty}
    checkpoint = {option.path[0]: option.value for option in options}.get("ckpt_path")
    saved = io.read(checkpoint, leave=io.TENSORS) if checkpoint else {}
    section = upgrade(saved) if saved else {}
    options, coming = _scheduled(options, saved) if trains else (options, {})
    typed, config = _applied(options, parts), {}
    names.allow_only(part.class_path for part in typed.values() if part.class_path)
    if section:
        config = _inherit(section, parts, typed)
        # A wrapper that the user appends leaves the file's in place.
        wrappers = _applied(options, parts)["data"].arguments.get("wrappers")
        is_replaced = wrappers == typed["data"].arguments.get("wrappers", ...)
        for stored in (parts["data"].arguments, parts["data"].withheld):
            if "wrappers" in stored and not (trains or is_replaced):
                stored["wrappers"] = without_recorders(stored["wrappers"])
    elif trains and parts["model"].base is RLModule and not typed["model"].class_path:
        _choose(parts, typed)
    parts = _applied(options, parts)
    config |= {name: part.to_config() for name, part in parts.items()}
    for part in _applied(_options_of(coming), parts).values() if coming else ():
        part.to_config()  # It checks the names now, and not hours into the run.
    # A name that occurs more often than the user wrote it is also the file's, in some other place.
    own, all_ = (collections.Counter(s for p in ps.values() for s in p.strings()) for ps in (typed, parts))
    names.allow_only(name for name, times in own.items() if all_[name] == times)
    return Merged([f"--config={configs.dump(config, line=True)}", *argv], parts, checkpoint, coming)


def written(words: list[str]) -> dict[str, Any]:
    """The flags and the keys of the config files. One that is given again holds all its values."""
    found: dict[str, Any] = {}
    for path, value, _ in _read(words)[1]:
        name = ".".join(path)
        found[name] = [found[name], value] if name in found else value
    return found


def refuse_stray(words: list[str]) -> None:
    """For the commands that take only options: say how to write a word that belongs to none."""
    if word := next((flag for flag, _ in _flags(words) if not flag.startswith("-")), None):
        flag = "--preset" if word in presets.files() else _FLAG_OF_ENDING.get(os.path.splitext(word)[1])
        hint = f"Write {flag} {word}." if flag else "Each takes one value, and a list is written as [1,2]."
        raise ConfigError(f"{word} belongs to no option. {hint}")


def inlined(words: list[str]) -> list[str]:
    """The same command with the content of its config files, which may then change without effect."""
    return [flag if text is None else f"{flag}={text}" for flag, text in map(_inline, _in_order(words))]


def _inline(option: tuple[str, str | None]) -> tuple[str, str | None]:
    flag, text = option
    is_file = flag in ("-c", "--config") and text is not None and not text.startswith("{")
    return ("--config", configs.dump(configs.read(str(text)), line=True)) if is_file else option


def _scheduled(options: list[_Option], saved: Checkpoint) -> tuple[list[_Option], schedule.Changes]:
    """The options with the changes that a checkpoint has reached in the schedule's place, and the rest."""
    places = [place for place, option in enumerate(options) if option.path[0] == "schedule"]
    command = saved[SECTION].get("command", {}) if saved else {}
    if not places:
        # Its values would count as typed, and a file must not choose what is imported.
        if command.get("has_changes_left") and "run" in saved[SECTION]:
            raise ConfigError(
                "The checkpoint's run follows a schedule. Give its --config or --schedule again, or "
                "--schedule null to go on without further changes."
            )
        return options, {}
    path, value, _ = options[place := places[-1]]
    changes = schedule.checked(value if len(path) == 1 else path)
    frames = saved["state_dict"]["_extra_state"]["frames"] if saved else 0
    if "waiting_change" in command:  # Its frame has passed, but its epoch has yet to end.
        frames = command["waiting_change"] - 1
    due = _options_of({frame: values for frame, values in changes.items() if frame <= frames})
    coming = {frame: values for frame, values in changes.items() if frame > frames}
    return [*options[:place], *due, *options[place:]], coming


def _options_of(changes: schedule.Changes) -> list[_Option]:
    pairs = (pair for values in changes.values() for pair in values.items())
    return [_Option(name.split("."), value, False) for name, value in pairs]


def _choose(parts: dict[str, Part], typed: dict[str, Part]) -> None:
    """Put an agent that suits the spaces, and its settings, beneath the user's options."""
    part = typed["data"]
    if part.arguments.get("source"):
        raise ConfigError("fit cannot tell which agents a source serves. Name one with --model.")
    if not part.arguments.keys() & {"env", "dataset"}:
        raise ConfigError("fit needs --data.env or --data.dataset, or a --preset, --config or --ckpt_path.")
    config = dataclasses.replace(part, fixed=False, base=part.resolve()).to_config()
    names.allow_only([*part.strings(), config["class_path"]])
    data = cast(RLDataModule, part.resolve()(**part.revived(config["init_args"])))
    spec, num_envs = data_internals(data).inspect()
    is_fixed = "num_envs" in part.arguments or num_envs > 1 or data_internals(data).shares_env
    given = part.arguments | {"total_frames": data_internals(data).settings.total_frames}
    parts["model"].class_path, *chosen = choose(spec, num_envs if is_fixed else None, given)
    flags = [f"--model {parts['model'].class_path}"]
    for name, arguments in zip(BASES, chosen, strict=True):
        taken = set(typed[name].arguments)
        if "frames_per_cycle" in part.arguments:  # What follows from it is then left to the agent.
            taken |= {"batch_size", "num_envs"}
        parts[name].arguments = {key: value for key, value in arguments.items() if key not in taken}
        for key, value in parts[name].arguments.items():
            flags += [f"--{name}.{key}", shlex.quote(json.dumps(value).strip('"'))]
    task = f"a choice among {spec.choose_from}" if spec.choose_from else f"{spec.action} actions"
    task = "several agents" if spec.team else task
    rank_zero_info(f"No --model was given. For {task} and this budget, it is:\n  {' '.join(flags)}")


def _read(words: list[str]) -> tuple[list[str], list[_Option]]:
    """The words that are not about `model` or `data`, and every option."""
    argv: list[str] = []
    options: list[_Option] = []
    for flag, text in _in_order(words):
        if text is None or flag.endswith(".help"):
            argv += [flag] if text is None else [flag, text]
        elif flag == "--import":
            names.allow_module(text)
        elif flag in ("-c", "--config"):
            content = configs.parse_option(text) if text.startswith("{") else configs.read(text)
            if not isinstance(content, dict):
                raise ConfigError(f"config {text} is not valid YAML.")
            if "config" in content:
                raise ConfigError(f"config {text} cannot name another; repeat --config instead.")
            rest = {k: v for k, v in content.items() if str(k).partition(".")[0] not in BASES}
            rest = {key: credentials.reveal(value, f"--{key}") for key, value in rest.items()}
            # A file's schedule overrides the file's first values.
            items = sorted((content | rest).items(), key=lambda item: item[0] == "schedule")
            options += [_Option(str(key).split("."), value, True) for key, value in items]
            if rest:
                argv.append(f"--config={configs.dump(names.plain(rest), line=True)}")
        else:
            path = flag.lstrip("-").split(".")
            value = text if flag == "--ckpt_path" else configs.parse_option(text)
            options.append(_Option(path, value, False))
            if path[0] not in BASES:
                is_exponent = type(value) is int and "e" in text.lower()  # The parser refuses 1e6 as an int.
                argv.append(f"{flag}={value if is_exponent else text}")
    return argv, options


def _in_order(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its text. A preset is a config that lies beneath all else, wherever it stands."""
    for flag, text in sorted(_flags(words), key=lambda pair: pair[0] != "--preset"):
        yield ("--config", presets.path_of(text or "name")) if flag == "--preset" else (flag, text)


def _flags(words: list[str]) -> Iterator[tuple[str, str | None]]:
    rest = list(words)
    while rest:
        flag, equals, text = rest.pop(0).partition("=")
        if equals:
            yield flag, text
        else:
            has_value = flag.startswith("-") and rest and not rest[0].startswith("--")
            yield flag, rest.pop(0) if has_value else None


def _applied(options: list[_Option], parts: dict[str, Part]) -> dict[str, Part]:
    """Copies of the parts, with the options on top."""
    parts = copy.deepcopy(parts)
    for (name, *path), value, from_file in options:
        if name in parts:
            parts[name].set(path, value, merge=from_file)
    return parts


def _inherit(section: dict[str, Any], parts: dict[str, Part], typed: dict[str, Part]) -> dict[str, Any]:
    """Start the parts from a checkpoint's arguments, and return the rest of its config."""
    agent, data = section["agent"], section["data"]
    parts["model"].class_path, parts["data"].class_path = agent["class_path"], data["class_path"]
    parts["model"].inherit(agent["init_args"], typed["model"])
    parts["data"].inherit(data["init_args"] | section["resolved"], typed["data"])
    command = section.get("command", {})  # A run from Python has none.
    trainer = {name: command[name] for name in INHERITED if name in command}
    trainer["precision"] = section["precision"]
    return {"trainer": trainer, "save_every_minutes": command.get("save_every_minutes")}
