"""Reading Stable-Baselines3's files without unpickling them.

A zip's `data` is JSON in which each pickled object comes with the text of its attributes. That text, the
tensors, and the literal values in a pickle's listing are all that is read.
"""

import base64
import io
import json
import pathlib
import pickle
import pickletools
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from lightning_rl.errors import ConfigError
from lightning_rl.networks.encoders import MIN_IMAGE_SIDE
from lightning_rl.specs import Space
from lightning_rl.tools.paths import PathLike

PICKLED = ":serialized:"
_SAVE = (
    "numpy.savez('obs.npz', mean=env.obs_rms.mean, var=env.obs_rms.var, clip_obs=env.clip_obs, "
    "epsilon=env.epsilon)"
)


def read_model(source: pathlib.Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
    """The model's attributes, its policy's weights, and its other tensors."""
    try:
        with zipfile.ZipFile(source) as archive:
            files = (io.BytesIO(archive.read(f"{name}.pth")) for name in ("policy", "pytorch_variables"))
            weights, variables = (torch.load(file, "cpu", weights_only=True) or {} for file in files)
            return json.loads(archive.read("data")), weights, variables
    except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError) as error:
        raise ConfigError(f"{source} is no model that Stable-Baselines3 has saved, or is damaged.") from error
    except pickle.UnpicklingError as error:
        raise ConfigError(f"{source} holds pickled objects among its weights, so it was not read.") from error


def literals(entry: Mapping[str, Any] | None) -> list[Any]:
    """The numbers, texts and bytes that a pickled attribute spells out, in order. Nothing in it is run."""
    listing = pickletools.genops(base64.b64decode(entry[PICKLED])) if entry else ()
    return [value for code, value, _ in listing if re.search("INT|UNICODE|BYTE", code.name)]


def read_space(saved: Mapping[str, Any], side: str) -> Space:
    """The space of the `observation` or of the `action`."""
    text = saved[f"{side}_space"]
    kind, shape = text[":type:"].rstrip("'>").rpartition(".")[2], tuple(text.get("_shape") or ())

    def numbers(name: str, unknown: float | None = None) -> np.ndarray:
        # NumPy shortens the text of a long array, but Gymnasium adds that of equal bounds.
        written = str(text.get(name, 0))
        written = str(text.get(f"{name}_repr") or written) if "..." in written else written
        if "..." in written and unknown is None:
            raise ConfigError(f"The model's {side} space is too large to be read without unpickling.")
        values: list[Any] = [unknown] if "..." in written else re.sub(r"[][,]", " ", written).split()
        values = [value == "True" for value in values] if text["dtype"] == "bool" else values
        return np.resize(np.array(values, text["dtype"]), shape)

    space: spaces.Space[Any]
    if kind == "Box":
        unknown = np.inf if side == "observation" and "float" in text["dtype"] else None
        space = spaces.Box(
            numbers("low", unknown and -unknown), numbers("high", unknown), shape, text["dtype"]
        )
    elif kind in ("Discrete", "MultiDiscrete") and not numbers("start").any():
        is_single = kind == "Discrete"
        space = spaces.Discrete(int(text["n"])) if is_single else spaces.MultiDiscrete(numbers("nvec"))
    elif kind == "MultiBinary":
        space = spaces.MultiBinary(shape)
    else:
        raise ConfigError(f"The model's {side} is a {kind}. Only a Box, or choices that start at 0, convert.")
    if (found := Space.of(space, side)).is_image and sorted(shape)[-2] >= MIN_IMAGE_SIDE:
        raise ConfigError("The model sees images. Only an MlpPolicy on vectors converts.")
    return found


def read_statistics(path: PathLike | None, saved: Mapping[str, Any], space: Space) -> dict[str, Tensor]:
    """VecNormalize's `mean`, `var`, `clip_obs` and `epsilon`, or nothing if it was not used."""
    if path is None and _shows_normalizing(saved, space):
        raise ConfigError(
            "The model was trained under VecNormalize, whose statistics are in another pickle. Save them "
            f"with {_SAVE}, and give that as statistics; or give none, if observations were not normalised."
        )
    if path is None or str(path) == "none":
        return {}
    try:
        with np.load(path, allow_pickle=False) as file:
            found = {
                name: torch.tensor(file[name]).double() for name in ("mean", "var", "clip_obs", "epsilon")
            }
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"statistics: {path} must hold mean, var, clip_obs and epsilon. Save it with {_SAVE}."
        ) from error
    if not space.dtype.startswith("float") or {found["mean"].shape, found["var"].shape} != {space.shape}:
        raise ConfigError(
            f"statistics are for floats of shape {tuple(found['mean'].shape)}, but the model sees {space}."
        )
    return found


def _shows_normalizing(saved: Mapping[str, Any], space: Space) -> bool:
    if "gae_lambda" in saved:  # An on-policy model keeps raw observations only under VecNormalize.
        return saved.get("_last_original_obs") is not None
    if space.dtype != "float32":
        return False
    # Any other keeps both in any case. It shows only if the one that it saw has left the env's bounds.
    low, high = (bound.ravel().astype(np.float32) for bound in space.bounds())

    def is_outside(name: str) -> bool:
        arrays = (each for each in literals(saved.get(name)) if isinstance(each, bytes | bytearray))
        rows = (
            np.frombuffer(a, np.float32).reshape(-1, len(low)) for a in arrays if len(a) % low.nbytes == 0
        )
        return any(((row < low) | (row > high)).any() for row in rows)

    return is_outside("_last_obs") and not is_outside("_last_original_obs")
