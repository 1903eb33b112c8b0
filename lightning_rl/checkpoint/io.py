"""Reading checkpoints safely, and writing any file whole or not at all."""

import contextlib
import copy
import errno
import os
import pathlib
import pickle
import shutil
import sys
import uuid
import zipfile
from collections.abc import Collection, Iterator, Mapping
from typing import IO, Any

import filelock
import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_rl.checkpoint import folder
from lightning_rl.checkpoint.format import SECTION, upgrade
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import CheckpointError, RLError

#: The entries of a checkpoint that grow with the networks.
TENSORS = ("state_dict", "optimizer_states")
#: In a checkpoint that is a folder: the file with all but the shards, and how their folder's name begins.
_INDEX, _SHARDS = "checkpoint.pt", "shards-"
_locked: set[str] = set()


def read(path: str | os.PathLike[str], *, leave: Collection[str] = ()) -> dict[str, Any]:
    """Load a checkpoint onto the CPU, from a path or an fsspec URL, without running any code.

    The large tensors under the keys in `leave` stay on disk, until `folder.placed` reads them.
    """
    fs, inner = fsspec.url_to_fs(os.fspath(path))
    if is_folder := fs.isfile(f"{inner}/{_INDEX}"):
        if not isinstance(fs, LocalFileSystem):
            raise CheckpointError(f"{path} is a folder of shards. Copy it to a local disk.")
        inner = f"{inner}/{_INDEX}"
    try:
        with fs.open(inner, "rb") as file:
            if file.read(2) not in (b"PK", b""):
                raise CheckpointError(f"{path} is not a checkpoint.")
            if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > fs.size(inner):
                raise ValueError("It unpacks to more than its own size.")
            file.seek(0)
            # Mapped, a large buffer is read only if it is used. Windows could not replace the file.
            mapped = isinstance(fs, LocalFileSystem) and sys.platform != "win32"
            checkpoint = torch.load(inner if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {type(error).__name__}.") from error
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds pickled objects, which could run code, so it was not loaded."
        ) from error
    except (RuntimeError, EOFError, OSError, ValueError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is truncated or damaged, or is an archive of another kind.") from error
    # `ddp_spawn` returns an agent's bare state dictionary to its parent through the same plugin.
    if not (isinstance(checkpoint, dict) and "_extra_state" in checkpoint):
        upgrade(checkpoint, path)
    checkpoint = _unmapped(checkpoint, leave) if mapped else checkpoint
    if is_folder:
        checkpoint = folder.opened(checkpoint, os.path.dirname(inner))
        checkpoint |= {k: folder.placed(v, lambda _: None) for k, v in checkpoint.items() if k not in leave}
    return checkpoint


def _unmapped(checkpoint: Checkpoint, leave: Collection[str]) -> dict[str, Any]:
    """A copy in memory, which outlasts the file. Only replay stays mapped, until a fit copies it."""
    ranks = (checkpoint.get(SECTION, {}).get("run") or {}).get("ranks", ())
    left = [*(own["buffer"] for own in ranks), *map(checkpoint.get, leave)]
    return copy.deepcopy(checkpoint, {id(part): part for part in left if part})


@contextlib.contextmanager
def lock(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other processes from writing a local checkpoint. The OS drops the lock if this one dies."""
    fs, inner = fsspec.url_to_fs(os.fspath(path))
    if not isinstance(fs, LocalFileSystem) or (real := os.path.realpath(inner)) in _locked:
        yield
        return
    parent, name = os.path.split(real)
    lock = filelock.FileLock(os.path.join(parent, f".{name}.lock"), timeout=0)
    try:
        os.makedirs(parent, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise CheckpointError(
            f"Another run is writing to {path}. Stop it, or give this one a folder of its own "
            "(default_root_dir, or the dirpath of its ModelCheckpoint)."
        ) from None
    except NotImplementedError:  # A file system without locks.
        pass
    except OSError as error:
        raise CheckpointError(f"Cannot write the checkpoint {path}: {error.strerror}.") from error
    _locked.add(real)
    try:
        yield
    finally:
        _locked.remove(real)
        with contextlib.suppress(OSError):
            os.remove(lock.lock_file)
        lock.release()


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str], **storage_options: Any) -> Iterator[IO[bytes]]:
    """A neighbouring file to write, which is renamed over `path` unless something is raised."""
    fs, target = fsspec.url_to_fs(os.fspath(path), **storage_options)
    is_local = isinstance(fs, LocalFileSystem)
    if is_local and os.path.isdir(target) and not os.path.islink(target):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    # One fixed name, so that the next write clears away what a killed one left.
    partial = f"{target}.partial"
    try:
        fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        with fs.open(partial, "wb") as file:
            yield file
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        (os.replace if is_local else fs.mv)(partial, target)
    except BaseException:
        with contextlib.suppress(OSError):
            fs.rm(partial)
        raise


def write_files(contents: Mapping[pathlib.Path, bytes]) -> None:
    """Write local files that belong together. None replaces an older one until all are written."""
    try:
        with contextlib.ExitStack() as stack:
            for path, content in contents.items():
                file = stack.enter_context(_replacing(path.resolve()))
                file.write(content)
                file.flush()
    except OSError as error:
        raise RLError(f"Cannot write {path}: {error.strerror}. Any older file is unchanged.") from error


def write(checkpoint: Checkpoint, path: str | os.PathLike[str], **storage_options: Any) -> None:
    """Stream a checkpoint to a neighbouring file, then rename that over the old one.

    A crash, a full disk or a denied write leaves the old file as it was, and memory holds no second copy.
    A checkpoint that is a folder stays one, since no rename could put a file in its place.
    """
    fs, inner = fsspec.url_to_fs(os.fspath(path), **storage_options)
    with _writing(path), lock(path):
        if isinstance(fs, LocalFileSystem):
            if _is_folder(inner):
                _commit(checkpoint, inner, "")
                return
            shutil.rmtree(f"{inner}.partial", ignore_errors=True)  # A killed write of shards leaves a folder.
        with _replacing(path, **storage_options) as file:
            torch.save(checkpoint, file)


def can_be_folder(path: str) -> bool:
    """Whether `write_sharded` can write there."""
    fs, inner = fsspec.url_to_fs(path)
    return isinstance(fs, LocalFileSystem) and (_is_folder(inner) or not os.path.lexists(inner))


def write_sharded(checkpoint: Checkpoint, path: str, ranks: Ranks) -> None:
    """Write a folder, whole or not at all, in which each rank has its own shards. Every rank calls this.

    New shards go beside the old ones, and the renaming of one file then makes them the checkpoint's.
    """
    path, is_first = fsspec.url_to_fs(path)[1], ranks.rank == 0
    with _writing(path), lock(path) if is_first else contextlib.nullcontext():
        if is_first:
            _discard(f"{path}.partial")
        own = (uuid.uuid4().int % 2**62, _is_folder(path))
        number, existed = (values[0] for values in ranks.exchange(*own))
        target, name = path if existed else f"{path}.partial", f"{_SHARDS}{number:016x}"
        try:
            rest = folder.write(checkpoint, os.path.join(target, name), ranks)
        except OSError:
            shutil.rmtree(os.path.join(target, name), ignore_errors=True)
            raise
        if is_first:
            _commit(rest, target, name)
            os.replace(target, path)


def _is_folder(path: str) -> bool:
    # A link is replaced, as one to a file is, and not the checkpoint that it leads to.
    return os.path.isfile(os.path.join(path, _INDEX)) and not os.path.islink(path)


def _discard(partial: str) -> None:
    """Delete what a killed write has left, which may be a file or a folder."""
    if os.path.lexists(partial):
        (shutil.rmtree if os.path.isdir(partial) else os.remove)(partial)


def _commit(checkpoint: Checkpoint, path: str, shards: str) -> None:
    """Replace a folder's index, and only then delete all shards but those that it names."""
    with _replacing(os.path.join(path, _INDEX)) as file:
        torch.save(checkpoint, file)
    for name in os.listdir(path):
        if name.startswith(_SHARDS) and name != shards:
            shutil.rmtree(os.path.join(path, name), ignore_errors=True)


@contextlib.contextmanager
def _writing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # Torch's writer fails again as it closes, and that error hides the first.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"Cannot write the checkpoint {path}: {cause}. Any older file is unchanged."
        ) from error
