"""Keeping the files of an earlier run, where a new run writes files of the same names."""

import itertools
import os
from collections.abc import Collection, Iterable

import fsspec
from lightning.pytorch.utilities import rank_zero_info

from lightning_rl.checkpoint import io
from lightning_rl.checkpoint.format import SECTION
from lightning_rl.errors import CheckpointError


def exists(path: str) -> bool:
    """Whether there is a file at a local path or an fsspec URL."""
    fs, inner = fsspec.url_to_fs(path)
    return bool(fs.exists(inner))


def set_aside(paths: Iterable[str], *, copy: bool = False) -> None:
    """Move those of the files that exist into a new folder `earlier/N` beside them."""
    found = sorted({path for path in paths if exists(path)}, key=os.path.split)
    for folder, files in itertools.groupby(found, os.path.dirname):
        places = (os.path.join(folder, "earlier", str(number)) for number in itertools.count())
        fs, place = fsspec.url_to_fs(shown := next(place for place in places if not exists(place)))
        fs.makedirs(place, exist_ok=True)
        names = [os.path.basename(path) for path in files]
        for name in names:
            (fs.copy if copy else fs.mv)(fsspec.url_to_fs(os.path.join(folder, name))[1], f"{place}/{name}")
        rank_zero_info(f"Kept the earlier {' and '.join(names)} in {shown}")


def is_behind(path: str, sessions: Collection[str | None], frames: int) -> bool:
    """Whether a checkpoint was written in one of `sessions`, and no later than at `frames`."""
    try:
        checkpoint = io.read(path, leave=io.TENSORS)
    except CheckpointError:
        return False
    is_ours = checkpoint[SECTION]["session"] in sessions
    return is_ours and bool(checkpoint["state_dict"]["_extra_state"]["frames"] <= frames)
