"""The options of `fit` that a sweep starts from, checked once for all of its trials."""

import json
import pathlib
import re
from collections.abc import Mapping
from typing import Any

from lightning_rl.checkpoint.io import write_files
from lightning_rl.cli.options import BASES, inlined, merge, refuse_stray, written
from lightning_rl.cli.schedule import Changes, flags
from lightning_rl.cli.sweep.tasks import Shared
from lightning_rl.cli.training import RLCLI
from lightning_rl.core import configs, credentials, names
from lightning_rl.errors import ConfigError

#: What a sweep leaves in its folder, once it has trained anything.
_RESULTS = ["seed_*/**/*.ckpt", "seed_*/result.json", "trial_*", "member_*"]
_RESULTS += ["study.db", "best.yaml", "population.json"]
#: By this key, a base.json is known to be a sweep's, and not a config of the user's.
_MARK = "written by lightning-rl sweep"
#: The flags that would have no effect, and what to give instead. A config may hold the first two.
_OURS = {
    "data.seed": "--seeds",
    "trainer.default_root_dir": "--output",
    "ckpt_path": "the same --output to go on, or --model.init_from to start from a policy",
}


class _Parsed(RLCLI):
    def instantiate_classes(self) -> None:
        pass

    def options(self) -> dict[str, Any]:
        return dict(configs.parse(self.parser.dump(self.config, skip_unset=False)))

    def schedule(self) -> Changes:
        return self._merged.coming


class Base:
    """A sweep's words for `fit`.

    Attributes:
        written: The options as the user gave them, without credentials.
        schedule: The changes that they make during a run.
    """

    def __init__(self, words: list[str]) -> None:
        refuse_stray(words)
        self.words = inlined(words)
        self.written: dict[str, Any] = credentials.hide(written(self.words))
        typed = {word.partition("=")[0].removeprefix("--").replace(".init_args", "") for word in self.words}
        for name, instead in _OURS.items():
            if name in typed or (name == "ckpt_path" and self.written.get(name)):
                raise ConfigError(f"A sweep sets {name} itself. Give {instead}.")
        # A fault in the options would fail every run alike.
        parsed = _Parsed(args=self.words, run=False)
        self._all, self.schedule = parsed.options(), parsed.schedule()
        for name, single in (("devices", r"auto|1|\[\d+\]|\d+,"), ("num_nodes", "1"), ("strategy", "auto")):
            # A further rank would run the whole sweep again, and average its own trial's gradients with ours.
            if not re.fullmatch(single, str(value := self._all["trainer"][name])):
                raise ConfigError(
                    f"trainer.{name} is {value}, but a sweep trains each run on one device. Leave it out, or "
                    "choose a device with trainer.devices: [INDEX]."
                )

    def shared(self) -> Shared:
        """The words, for one device."""
        devices, accelerator = str(self._all["trainer"]["devices"]), self._all["trainer"]["accelerator"]
        is_free = devices in ("auto", "1")
        words = [*self.words, "--trainer.devices=1"] if is_free else self.words
        if self.schedule:  # It comes last, or on a resume a later flag would undo its changes.
            words = [*words, *flags({"schedule": self.schedule})]
        return Shared(words, is_free and accelerator in ("auto", "gpu", "cuda"))

    def claim(self, folder: pathlib.Path) -> None:
        """Note the options in the sweep's folder, unless that holds the results of others."""
        noted = folder / "base.json"
        content = json.dumps({_MARK: True} | self.written, skipkeys=True).encode()
        found = _comparable(noted.read_bytes()) if noted.exists() else {}
        if found | {_MARK: True} == _comparable(content):
            return
        if any(any(folder.glob(pattern)) for pattern in _RESULTS):
            raise ConfigError(f"output: {folder} holds a sweep of another config. Choose a new folder.")
        if noted.exists() and _MARK not in found:
            raise ConfigError(
                f"output: {folder} has a base.json that is not this sweep's. Choose a new folder."
            )
        write_files({noted: content})

    def write(self, path: pathlib.Path, values: Mapping[str, Any], **more: Any) -> None:
        """Write one config for `fit`: the user's options, with these values on top."""
        parts = merge([*self.words, *flags(values)]).parts
        config = {name: names.plain(part.to_config(), tuples=True) for name, part in parts.items()}
        defaults = _Parsed(args=[f"--config={configs.dump(config, line=True)}"], run=False).options()
        config |= _changed({k: v for k, v in self._all.items() if k not in BASES}, defaults)
        write_files({path: configs.dump(credentials.hide(config | more)).encode()})


def _changed(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    changed = {name: value for name, value in options.items() if value != defaults.get(name)}
    if "trainer" in changed:
        changed["trainer"] = _changed(changed["trainer"], defaults["trainer"])
    return changed


def _comparable(content: bytes) -> dict[str, Any]:
    try:
        return dict(json.loads(content, parse_constant=str))  # As a number, NaN would differ from itself.
    except (ValueError, TypeError):
        return {}
