"""Keeping passwords and keys out of all that a run writes.

A file holds the name of an environment variable in place of each. See docs/checkpoints.md.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from lightning_rl.errors import ConfigError

#: Under a name with one of these, any text or whole number is a credential.
_ALWAYS = re.compile(
    r"(^|_)(pass(word|wd|phrase|code)|pwd|credential|authorization|(client|app|api)_?secret"
    r"|(api|access|secret|private|licen[cs]e|account)_?key|(api|access|auth|bearer|refresh)_?token)s?(_\d+)?$"
)
#: These names are also used in games and for observations, so the value must look the part.
_SOMETIMES = {
    re.compile(r"(^|_)(token|secret|auth|cookie)s?(_\d+)?$"): re.compile(r"[^<\[].{7,}"),
    re.compile(r"(^|_)(key|signature)$"): re.compile(r"(?=.*\d.*\d)\S{8,}"),
}
#: Under any name: an address or connection string with a password, and the usual forms of keys.
_ANYWHERE = re.compile(
    r"://[^/@\s]*:[^/@\s]+@|://[^/@\s]{16,}@"
    r"|(?i:(^|[?&; ])[\w-]*(password|pwd|token|secret|key|sig(nature)?)=\S{6})"
    r"|^(Bearer|Basic) \S{12,}$|PRIVATE KEY-----|^eyJ[\w-]+\.[\w-]+\.|^AKIA\w{16}$"
    r"|^(sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{16,}$|^hf_[A-Za-z0-9]{30,}$"
)
_PLACEHOLDER = re.compile(r"(int\()?\$(LIGHTNING_RL_\w+)\)?")
#: Keys that are a config's own structure, and no part of an option's name.
_STRUCTURE = ("init_args", "dict_kwargs")


def _is_credential(value: str | int, path: tuple[Any, ...]) -> bool:
    words = [re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower() for key in path if isinstance(key, str)]
    if words[-1:] in (["class"], ["class_path"], ["as"], ["unstored"]):
        return False
    if any(map(_ALWAYS.search, words)):
        return value != ""
    if not isinstance(value, str):
        return False
    is_named = any(name.search(words[-1]) and form.fullmatch(value) for name, form in _SOMETIMES.items())
    return is_named or bool(_ANYWHERE.search(value))


def hide(value: Any, *path: Any) -> Any:
    """Nested data with a placeholder for each credential. `path` is its place, such as `data`."""
    if isinstance(value, Mapping):
        return {k: hide(item, *path, *([] if k in _STRUCTURE else [k])) for k, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(hide(item, *path, index) for index, item in enumerate(value))
    if type(value) not in (str, int) or _PLACEHOLDER.fullmatch(str(value)) or not _is_credential(value, path):
        return value
    variable = re.sub(r"[^A-Z0-9]+", "_", "_".join(map(str, ("lightning_rl", *path))).upper())
    return f"${variable}" if isinstance(value, str) else f"int(${variable})"


def reveal(value: Any, argument: str) -> Any:
    """Undo `hide`, from the environment. `argument` is what an error calls the value."""
    if type(value) is dict:
        return {key: reveal(item, f"{argument}.{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(reveal(item, argument) for item in value)
    if not (found := isinstance(value, str) and _PLACEHOLDER.fullmatch(value)):
        return value
    if not (text := os.environ.get(found[2])) or (found[1] and not text.removeprefix("-").isdecimal()):
        raise ConfigError(
            f"{argument} looks like a credential, so it was not stored. Pass it again, or set the "
            f"environment variable {found[2]}{' to the number' if found[1] else ''}."
        )
    return int(text) if found[1] else text


def variables(value: Any) -> list[str]:
    """The environment variables that the placeholders in a result of `hide` name."""
    return sorted({name for _, name in _PLACEHOLDER.findall(repr(value))})
