"""The sharded tensors of a checkpoint that is a folder, through torch's distributed checkpoints."""

import copy as copying
import dataclasses
import os
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata as records
from torch.distributed.checkpoint.api import CheckpointException

from lightning_rl.core import shards
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import CheckpointError

#: The key of the record that stands in a sharded tensor's place, and says where its pieces are.
_RECORD = "__shards__"


def replaced(
    value: Any, is_wanted: Callable[[Any], bool], new: Callable[[Any, str], Any], name: str = ""
) -> Any:
    """A copy of nested containers, with `new(item, its dotted name)` for each wanted item."""
    if is_wanted(value):
        return new(value, name[1:])
    if isinstance(value, dict):
        own = copying.copy(value)  # A state dictionary has the versions of its layers as an attribute.
        for key, item in value.items():
            own[key] = replaced(item, is_wanted, new, f"{name}.{key}")
        return own
    if type(value) in (list, tuple):
        return type(value)(replaced(item, is_wanted, new, f"{name}.{i}") for i, item in enumerate(value))
    return value


def write(checkpoint: Checkpoint, path: str, ranks: Ranks) -> Checkpoint:
    """Let each rank write its shards into a new folder. Returns the rest, with records in their place."""
    tensors: dict[str, Tensor] = {}
    replaced(checkpoint, shards.is_sharded, lambda tensor, name: tensors.update({name: tensor}))
    try:
        index = dcp.save(tensors, storage_writer=dcp.FileSystemWriter(path), process_group=ranks.group)
    except CheckpointException as error:
        raise OSError(_cause(error)) from error

    def record(tensor: Tensor, name: str) -> dict[str, Any]:
        pieces = []
        for chunk in index.state_dict_metadata[name].chunks:
            place = index.storage_data[records.MetadataIndex(name, chunk.offsets)]
            file = f"{os.path.basename(path)}/{place.relative_path}"
            if ranks.rank == 0 and not os.path.exists(os.path.join(path, place.relative_path)):
                raise OSError("The ranks do not share this folder, so set save_distributed_checkpoint=False")
            pieces.append((list(chunk.offsets), list(chunk.sizes), file, place.offset, place.length))
        return {_RECORD: pieces, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return replaced(checkpoint, shards.is_sharded, record)


def _cause(error: CheckpointException) -> str:
    return str(next(iter(error.failures.values()))[0]).partition("\n")[0]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that is still on disk, as `pieces`: offsets, sizes, file, first byte and bytes of each."""

    folder: str
    shape: torch.Size
    dtype: torch.dtype
    pieces: list[Any]

    def read(self, like: Tensor | None = None) -> Tensor:
        """The whole tensor on the CPU or, if it has the shape of a sharded `like`, this rank's shard."""
        if like is not None and shards.is_sharded(like) and like.shape == self.shape:
            tensor = torch.empty_like(like, dtype=self.dtype)
        else:
            tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load({"": tensor}, storage_reader=_Reader(self), no_dist=True)
        except CheckpointException as error:
            raise CheckpointError(f"{self.folder} is damaged: {_cause(error)[:200]}") from error
        return tensor


class _Reader(dcp.FileSystemReader):
    """Takes its index from our record. Torch's own, in `.metadata`, is a pickle that could run code."""

    def __init__(self, stored: Stored) -> None:
        super().__init__(stored.folder)
        self._stored = stored

    def read_metadata(self, *_: Any, **__: Any) -> records.Metadata:
        stored, chunks, places = self._stored, [], {}
        for offsets, sizes, file, start, length in stored.pieces:
            chunks.append(records.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes)))
            places[records.MetadataIndex("", offsets)] = types.SimpleNamespace(
                relative_path=file, offset=start, length=length, transform_descriptors=None
            )
        entry = records.TensorStorageMetadata(records.TensorProperties(stored.dtype), stored.shape, chunks)
        return records.Metadata({"": entry}, storage_data=places)


def opened(checkpoint: Checkpoint, folder: str) -> Checkpoint:
    """The checkpoint with a `Stored` for each record, once the folder's files are seen to hold them all."""
    files = {
        f"{inner.name}/{file.name}": file.stat().st_size
        for inner in os.scandir(folder)
        if inner.is_dir()
        for file in os.scandir(inner)
    }
    left = sum(files.values())

    def stored(record: Mapping[str, Any], name: str) -> Stored:
        nonlocal left
        found = Stored(folder, torch.Size(record["shape"]), record["dtype"], record[_RECORD])
        for *_, file, start, length in found.pieces:
            if start + length > files.get(file, -1):
                raise CheckpointError(f"{folder} is damaged: {file} is missing or cut short.")
        left -= found.shape.numel() * found.dtype.itemsize
        if left < 0 or sum(torch.Size(piece[1]).numel() for piece in found.pieces) != found.shape.numel():
            raise CheckpointError(f"{folder} is damaged: its files do not hold all of {name}.")
        return found

    return replaced(checkpoint, lambda value: isinstance(value, dict) and _RECORD in value, stored)


def placed(saved: Any, like: Callable[[str], Tensor | None], *, copy: bool = False) -> Any:
    """`saved` with each tensor in memory, and sharded as `like(its name)` is if their shapes agree.

    With `copy`, none stays in the memory that it had, which may be a mapped file.
    """

    def place(value: Tensor | Stored, name: str) -> Tensor:
        model = like(name)
        if isinstance(value, Stored):
            return value.read(model)
        value = shards.like(value, model) if model is not None and model.shape == value.shape else value
        return value.clone() if copy else value

    return replaced(saved, lambda value: isinstance(value, (Tensor, Stored)), place)
