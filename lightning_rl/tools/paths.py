"""Choosing the files to write."""

import contextlib
import itertools
import os
import pathlib
import tempfile
from collections.abc import Iterator

from lightning_rl.errors import ConfigError, RLError, local_path
from lightning_rl.trainer.earlier import exists

PathLike = str | os.PathLike[str]


def output_file(output: PathLike, *endings: str) -> pathlib.Path:
    """The path of a file to write, checked before the work begins."""
    path = local_path("output", output)
    if path.is_dir():
        raise ConfigError(f"output: {output} is a folder. Name a file that ends in {' or '.join(endings)}.")
    if path.suffix.lower() not in endings:
        raise ConfigError(f"output must end in {' or '.join(endings)}, got {output}.")
    return path


@contextlib.contextmanager
def output_folder(output: PathLike) -> Iterator[pathlib.Path]:
    """A folder to fill, which becomes `output` unless something is raised. No file is replaced."""
    path = local_path("output", output).resolve()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise ConfigError(f"output: {output} exists and is not empty. Name a new folder.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (folder := pathlib.Path(scratch, path.name)).mkdir()
            yield folder
            if path.exists():
                path.rmdir()
            folder.rename(path)
    except OSError as error:
        raise RLError(f"Cannot write {output}: {error.strerror}.") from error


def unused(path: PathLike) -> str:
    """A path or URL, or if a file has that name, the first free one of `NAME-v1`, `NAME-v2` and so on."""
    stem, suffix = os.path.splitext(path)
    versions = (f"{stem}-v{number}{suffix}" for number in itertools.count(1))
    return next(free for free in itertools.chain([stem + suffix], versions) if not exists(free))
