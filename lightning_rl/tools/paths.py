"""Choosing the files to write."""

import itertools
import os
import pathlib

from lightning_rl.errors import ConfigError
from lightning_rl.trainer.earlier import exists

PathLike = str | os.PathLike[str]


def output_file(output: PathLike, *endings: str) -> pathlib.Path:
    """The path of a file to write, checked before the work begins."""
    path = pathlib.Path(output)
    if path.is_dir():
        raise ConfigError(f"output: {output} is a folder. Name a file that ends in {' or '.join(endings)}.")
    if path.suffix.lower() not in endings:
        raise ConfigError(f"output must end in {' or '.join(endings)}, got {output}.")
    return path


def unused(path: PathLike) -> str:
    """A path or URL, or if a file has that name, the first free one of `NAME-v1`, `NAME-v2` and so on."""
    stem, suffix = os.path.splitext(path)
    versions = (f"{stem}-v{number}{suffix}" for number in itertools.count(1))
    return next(free for free in itertools.chain([stem + suffix], versions) if not exists(free))
