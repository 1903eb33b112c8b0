"""Merging a checkpoint's arguments, config files and the command line, before the parser.

The parser would import whatever a checkpoint names, and would not tell it from the user's words.
"""

import collections
import copy
import dataclasses
import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_rl.checkpoint import io
from lightning_rl.checkpoint.arguments import without_recorders
from lightning_rl.checkpoint.format import upgrade
from lightning_rl.cli import presets
from lightning_rl.cli.choosing import choose
from lightning_rl.cli.parts import Part
from lightning_rl.core import configs, credentials, names
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError
from lightning_rl.module import RLModule

BASES: dict[str, type] = {"model": RLModule, "data": RLDataModule}
#: The Trainer's options that a resumed run inherits. Hardware and stopping limits are left out.
INHERITED = ("deterministic", "check_val_every_n_epoch", "val_check_interval", "limit_val_batches")


#: An option's dotted path, its value, and whether it stood in a config file.
_Option = tuple[list[str], Any, bool]


@dataclasses.dataclass
class Merged:
    """A command's options, once all their sources are joined.

    Attributes:
        argv: The words for the parser.
        parts: `model` and `data`; none if the command asks for help.
        ckpt_path: The checkpoint that they started from, if any.
    """

    argv: list[str]
    parts: dict[str, Part] = dataclasses.field(default_factory=dict)
    ckpt_path: str | None = None


def merge(
    words: list[str], empty: Sequence[Part] = (), *, trains: bool = True, may_choose: bool = False
) -> Merged:
    """Join a command's words, starting from `empty` parts.

    Unless it `trains`, no file starts a recorder. If it `may_choose`, an agent is picked where none is named.
    """
    argv, said = _read(words)
    if any(word in ("-h", "--help") or word.endswith(".help") for word in argv):
        return Merged(argv)
    parts, first = {name: Part(name, base) for name, base in BASES.items()} | {p.name: p for p in empty}, {}
    typed = _apply(said, copy.deepcopy(parts))
    names.allow_only(part.class_path for part in typed.values() if part.class_path)
    if checkpoint := {path[0]: value for path, value, _ in said}.get("ckpt_path"):
        first = _inherit(upgrade(io.read(checkpoint)), parts, typed)
        # A wrapper that the user appends leaves the file's in place.
        own_wrappers = typed["data"].arguments.get("wrappers", ...)
        is_replaced = own_wrappers == _apply(said, copy.deepcopy(parts))["data"].arguments.get("wrappers")
        for stored in (parts["data"].arguments, parts["data"].withheld):
            if "wrappers" in stored and not (trains or is_replaced):
                stored["wrappers"] = without_recorders(stored["wrappers"])
    elif may_choose and parts["model"].base is RLModule and not typed["model"].class_path:
        _choose(parts, typed)
    _apply(said, parts)
    first |= {name: part.to_config(exact=False) for name, part in parts.items()}
    # A name that occurs more often than the user wrote it is also the file's, in some other place.
    own, all_ = (collections.Counter(s for p in ps.values() for s in p.strings()) for ps in (typed, parts))
    names.allow_only(name for name, times in own.items() if all_[name] == times)
    return Merged([f"--config={configs.dump(first, line=True)}", *argv], parts, checkpoint)


def _choose(parts: dict[str, Part], typed: dict[str, Part]) -> None:
    """Put an agent that suits the spaces, and its settings, beneath the user's options."""
    part = typed["data"]
    if not part.arguments.keys() & {"env", "dataset"}:
        raise ConfigError("fit needs --data.env or --data.dataset, or a --preset, --config or --ckpt_path.")
    config = dataclasses.replace(part, fixed=False, base=part.resolve()).to_config(exact=True)
    names.allow_only([*part.strings(), config["class_path"]])
    data = part.resolve()(**credentials.reveal(config["init_args"], "--data"))
    spec, num_envs = data.inspect()
    is_fixed = "num_envs" in part.arguments or num_envs > 1 or data.shares_env
    given = part.arguments | {"total_frames": data.settings.total_frames}
    parts["model"].class_path, *chosen = choose(spec, num_envs if is_fixed else None, given)
    flags = [f"--model {parts['model'].class_path}"]
    for name, arguments in zip(BASES, chosen, strict=True):
        # What follows from a cycle's size is left to the agent if the user has given that size.
        taken = {*typed[name].arguments, *["batch_size", "num_envs"] * ("frames_per_cycle" in part.arguments)}
        parts[name].arguments = {key: value for key, value in arguments.items() if key not in taken}
        for key, value in parts[name].arguments.items():
            flags += [f"--{name}.{key}", shlex.quote(json.dumps(value).strip('"'))]
    task = "several agents" if spec.team else f"{spec.action} actions"
    rank_zero_info(f"No --model was given. For {task} and this budget, it is:\n  {' '.join(flags)}")


def _read(words: list[str]) -> tuple[list[str], list[_Option]]:
    """The words that are not about `model` or `data`, and every option."""
    argv: list[str] = []
    said: list[_Option] = []
    # A preset lies beneath every other option, wherever it stands.
    for flag, text in sorted(_options(words), key=lambda option: option[0] != "--preset"):
        if flag == "--preset":
            flag, text = "--config", presets.path_of(text or "name")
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
            said += [(str(key).split("."), value, True) for key, value in (content | rest).items()]
            argv += [f"--config={configs.dump(names.plain(rest), line=True)}"] if rest else []
        else:
            path, value = (
                flag.lstrip("-").split("."),
                text if flag == "--ckpt_path" else configs.parse_option(text),
            )
            said.append((path, value, False))
            if isinstance(value, (list, dict)) or (type(value) is int and "e" in text.lower()):
                text = configs.dump(names.plain(value), line=True)  # The parser would refuse 1e6 for an int.
            argv += [] if path[0] in BASES else [f"{flag}={text}"]
    return argv, said


def _options(words: list[str]) -> Iterator[tuple[str, str | None]]:
    rest = list(words)
    while rest:
        flag, equals, text = rest.pop(0).partition("=")
        if equals:
            yield flag, text
        else:
            has_value = flag.startswith("-") and rest and not rest[0].startswith("--")
            yield flag, rest.pop(0) if has_value else None


def _apply(said: list[_Option], parts: dict[str, Part]) -> dict[str, Part]:
    for (name, *path), value, from_file in said:
        if name in parts:
            parts[name].set(path, value, merge=from_file)
    return parts


def _inherit(section: dict[str, Any], parts: dict[str, Part], typed: dict[str, Part]) -> dict[str, Any]:
    for name, entry, extra in (
        ("model", section["agent"], {}),
        ("data", section["data"], section["resolved"]),
    ):
        parts[name].class_path = entry["class_path"]
        parts[name].inherit(entry["init_args"] | extra, typed[name])
    command = section.get("command", {})
    trainer = {name: command[name] for name in INHERITED if name in command}
    trainer["precision"] = section["precision"]
    return {"trainer": trainer, "save_every_minutes": command.get("save_every_minutes")}
