"""What a checkpoint holds, and how older ones are brought up to date. See docs/checkpoints.md."""

import collections
import os
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from lightning_rl.checkpoint.migrations import MIGRATIONS
from lightning_rl.core import shards
from lightning_rl.errors import CheckpointError

#: Our entry in Lightning's checkpoint dictionary.
SECTION = "lightning_rl"
VERSION = 2

_ARRAY = "__ndarray__"


def upgrade(checkpoint: Any, origin: object = "The checkpoint") -> dict[str, Any]:
    """Check that a checkpoint is ours, migrate it to `VERSION`, and return our section."""
    section = checkpoint.get(SECTION) if isinstance(checkpoint, dict) else None
    if not isinstance(section, dict) or not isinstance(section.get("version"), int):
        raise CheckpointError(f"{origin} was not written by lightning_rl.")
    if section["version"] > VERSION:
        raise CheckpointError(
            f"{origin} has format {section['version']}, and this lightning_rl reads formats up to "
            f"{VERSION}. Upgrade lightning_rl."
        )
    for version in range(section["version"], VERSION):
        MIGRATIONS[version](checkpoint, section)
        section["version"] = version + 1
    return section


def pack(value: Any, where: str = "checkpoint") -> Any:
    """`value` as CPU tensors and plain types, which load anywhere with `weights_only=True`.

    Sharded tensors stay, for the strategy to write.
    """
    if isinstance(value, torch.Tensor):
        return value.detach() if shards.is_sharded(value) else value.detach().cpu()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        # Through a flat view of bytes, so that shapes and types that torch lacks survive.
        # The type's name says nothing of the byte order, which must thus be the usual one.
        content = torch.from_numpy(np.require(value.reshape(-1), value.dtype.name, ["C", "W"]).view(np.uint8))
        return {_ARRAY: content, "dtype": value.dtype.name, "shape": value.shape}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, collections.Counter):  # The milestones of `MultiStepLR`.
        return collections.Counter(pack(dict(value), where))
    if isinstance(value, (dict, TensorDictBase)):
        return {pack(key, where): pack(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(pack(item, where) for item in value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a safe checkpoint cannot hold. Use tensors, "
        "arrays, numbers, strings, lists and dictionaries."
    )


def pack_weights(state: dict[str, Any]) -> dict[str, Any]:
    """`pack`, after which a tensor of a GPU that has several names is still one, and is written once."""
    moved: dict[object, torch.Tensor] = {}

    def once(value: Any) -> Any:
        if type(value) is not torch.Tensor or not value.is_cuda or value.layout != torch.strided:
            return value
        place = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        return moved[place] if place in moved else moved.setdefault(place, value.cpu())

    return pack({key: once(value) for key, value in state.items()}, "state_dict")


def unpack(value: Any) -> Any:
    """Turn what `pack` made of NumPy arrays back into arrays."""
    if isinstance(value, dict) and _ARRAY in value:
        content = np.frombuffer(value[_ARRAY].numpy(), value["dtype"])
        return content.reshape(value["shape"]).copy()
    if isinstance(value, dict):
        return {key: unpack(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(unpack(item) for item in value)
    return value
