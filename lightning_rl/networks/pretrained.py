"""An image encoder from timm or transformers, which a checkpoint can make again without its files."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_rl.checkpoint import folder
from lightning_rl.core import shards
from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import CheckpointError, ConfigError, check_int
from lightning_rl.networks import backbones
from lightning_rl.networks.backbones import Backbone
from lightning_rl.networks.constants import WithConstants
from lightning_rl.networks.encoders import Pixels
from lightning_rl.networks.modes import keep_in_eval
from lightning_rl.specs import Space

_LONGEST_SIDE = 4096
#: Gives the state that models are taken from, and says whether any that it lacks may be read by name.
_saved: contextvars.ContextVar[tuple[Callable[[], Mapping[str, Any]], bool]]
_saved = contextvars.ContextVar("saved", default=(dict, True))


@contextlib.contextmanager
def models_from(state: Callable[[], Mapping[str, Any]], *, or_by_name: bool = False) -> Iterator[None]:
    """Within this, `Pretrained` takes its model from an agent's `state_dict`, which is read only then."""
    token = _saved.set((functools.cache(state), or_by_name))
    try:
        yield
    finally:
        _saved.reset(token)


class Pretrained(nn.Module):
    """A pretrained image model of timm or transformers, with its own preprocessing and no classifier.

    Each frame of a stack is encoded by itself, and their features are joined. The model stays in eval mode
    even while it is trained: dropout is off, and batch norm keeps its statistics.

    Args:
        space: That of a uint8 image, in colour or grey, or of a stack of them.
        name: A model on the Hugging Face Hub, such as `timm/resnet18.a1_in1k`, or a folder that holds one.
        frozen: Whether its weights stay as they are.
        size: If set, the whole image is resized to this height and width, in place of the model's own
            resizing and cropping.

    Attributes:
        model: The library's module.
    """

    def __init__(
        self, space: Space, name: str | os.PathLike[str] = "", frozen: bool = True, size: int | None = None
    ) -> None:
        super().__init__()
        if not (isinstance(space, Space) and space.is_image):
            raise ConfigError(f"encoders: Pretrained needs a uint8 image, got {space}.")
        if not (name and isinstance(name, (str, os.PathLike))):
            raise ConfigError(
                "encoders: Pretrained needs a name, such as timm/resnet18.a1_in1k, or a folder."
            )
        if not isinstance(frozen, bool):
            raise ConfigError(f"encoders: frozen must be true or false, got {frozen!r}.")
        self.name, size = os.fspath(name), None if size is None else check_int("encoders: size", size)
        try:
            with torch.random.fork_rng(devices=[]):  # Later networks start alike, wherever this came from.
                self.backbone, weights = _find(self.name, size)
                self.model = keep_in_eval(self.backbone.build(size))
            self.model.load_state_dict(weights)
            self.preprocess = _Preprocess(space, self.backbone, size)
            with torch.no_grad():
                self(torch.zeros(1, *space.shape, dtype=torch.uint8))
        except CheckpointError:
            raise
        except Exception as error:  # The libraries have no common kind of error.
            cause = " ".join(str(error).split())[:400]
            cause = cause if isinstance(error, ConfigError) else f"{type(error).__name__}: {cause}"
            raise ConfigError(f"encoders: Pretrained cannot use {self.name!r}. {cause}") from error
        self.requires_grad_(not frozen)

    def forward(self, x: Tensor) -> Tensor:
        """`[rows, *shape]` bytes to `[rows, frames * features]`."""
        features = self.backbone.features(self.model, self.preprocess(x))
        return features.reshape(-1, self.preprocess.frames * features.shape[1])

    def get_extra_state(self) -> StateDict:
        return {"pretrained": self.name, "backbone": json.dumps(dataclasses.asdict(self.backbone))}

    def set_extra_state(self, state: StateDict) -> None:
        saved = Backbone(**json.loads(state["backbone"]))
        if dataclasses.replace(saved, config=self.backbone.config) != self.backbone:
            raise ConfigError(
                f"encoders: the saved weights are of {state['pretrained']!r}, which preprocesses images "
                f"otherwise than {self.name!r}."
            )


def _find(name: str, size: int | None) -> tuple[Backbone, StateDict]:
    read, or_by_name = _saved.get()
    state, others = read(), set()
    for key in sorted(state, key=lambda key: "policy." not in key):  # Critics may have learnt otherwise.
        if isinstance(own := state[key], dict) and "pretrained" in own:
            if own["pretrained"] == name:
                prefix = key.removesuffix("_extra_state") + "model."
                weights = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
                weights = folder.replaced(weights, shards.is_sharded, lambda shard, _: shards.whole(shard))
                return Backbone(**json.loads(own["backbone"])), folder.placed(weights, lambda _: None)
            others.add(repr(own["pretrained"]))
    if not or_by_name:
        held = f"Give the name that it was saved under, {' or '.join(sorted(others))}." if others else ""
        raise ConfigError(f"The checkpoint does not hold that model, and nothing is fetched for one. {held}")
    return backbones.read(name, size)


class _Preprocess(WithConstants):
    """`[rows, *shape]` bytes to a model's `[rows * frames, channels, height, width]` inputs.

    Resizing and cropping are a product with a matrix for each axis, which any export can hold.
    """

    down: Tensor
    across: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, space: Space, backbone: Backbone, size: int | None) -> None:
        super().__init__()
        self.pixels = Pixels(space)
        channels, *sides = self.pixels.shape
        in_frame = channels // space.shape[0] if len(space.shape) == 4 else channels
        self.shape = (1 if in_frame % 3 else 3, *sides)
        self.frames = channels // self.shape[0]
        resize, crop = ([size, size], None) if size else (backbone.resize, backbone.crop)
        if isinstance(resize, int):
            resize = [int(resize * side / min(sides)) for side in sides]
        down, across = (
            _resizing(*axis, backbone) for axis in zip(sides, resize, crop or resize, strict=True)
        )
        mean, std = (torch.tensor(values)[:, None, None] for values in (backbone.mean, backbone.std))
        self.keep(down=down.T.contiguous(), across=across, mean=mean, std=std)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pixels(x).contiguous().reshape(-1, *self.shape)
        x = (self.down @ (x @ self.across).clamp(0, 1)).clamp(0, 1)
        return (x - self.mean) / self.std  # A grey frame becomes each of the channels.


def _resizing(old: int, new: int, kept: int, backbone: Backbone) -> Tensor:
    """`[old, kept]`: takes a line of pixels to the middle `kept` of `new` ones."""
    if not kept <= new <= _LONGEST_SIDE:
        raise ConfigError(f"Images cannot be resized to {new} pixels a side and cropped to {kept}. Set size.")
    matrix = F.interpolate(
        torch.eye(old)[None, None], (old, new), mode=backbone.interpolation, antialias=True
    )
    first = round((new - kept) / 2) if backbone.library == "timm" else (new - kept) // 2
    return matrix[0, 0, :, first : first + kept].contiguous()
