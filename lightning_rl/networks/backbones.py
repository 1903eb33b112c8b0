"""Image models of timm and transformers: reading one, and building it again from plain data.

That data may come from a checkpoint, and both libraries have settings that open files or fetch code. So
`build` passes on only what is known to do neither.
"""

import dataclasses
import json
import math
import os
import pathlib
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.core.aliases import StateDict
from lightning_rl.errors import ConfigError, require

_FAMILIES = ("clip_vision_model", "convnext", "convnextv2", "dinov2", "dinov2_with_registers", "dinov3_vit")
_TRANSFORMERS = (*_FAMILIES, "regnet", "resnet", "siglip_vision_model", "swin", "vit")
_TIMM_ARGUMENTS = {"act_layer", "global_pool", "img_size", "in_chans", "num_classes"}
#: Pillow's numbers for the filters that torch has.
_FILTERS = {2: "bilinear", 3: "bicubic"}


@dataclasses.dataclass(frozen=True)
class Backbone:
    """All about a model but its weights.

    Attributes:
        library: `timm` or `transformers`.
        config: What the library builds the layers from.
        resize: The height and width that images are given, or the length of their shorter side.
        crop: The height and width of the centre that is then kept, if any.
        interpolation: `bilinear` or `bicubic`.
        mean: What is subtracted from each channel, on a scale of 0 to 1.
        std: What each is then divided by.
    """

    library: str
    config: dict[str, Any]
    resize: list[int] | int
    crop: list[int] | None
    interpolation: str
    mean: list[float]
    std: list[float]

    def build(self, size: int | None) -> nn.Module:
        """The model without its classifier, with random weights. `size` replaces that of its images."""
        if self.library == "timm":
            return _timm_model(self.config, size)
        config = _transformers_config(self.config)
        return _library("transformers").AutoModel.from_config(config, **_transformers_options(config))

    def features(self, model: nn.Module, images: Tensor) -> Tensor:
        """`[rows, features]` for preprocessed images: the pooled output, or else the class token."""
        if self.library == "timm":
            return model(images)
        outputs = model(pixel_values=images)
        pooled = outputs.pooler_output
        return outputs.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


def read(name: str, size: int | None) -> tuple[Backbone, StateDict]:
    """A model and its weights, from a folder or the Hugging Face Hub."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        name, source, file = folder, "local-dir", os.path.join(folder, "config.json")
    elif name.count("/") != 1 or name.startswith((".", "~", "/")):
        raise ConfigError("There is no such folder, and a name on the Hub has the form owner/model.")
    else:
        source, file = "hf-hub", _library("huggingface_hub").hf_hub_download(name, "config.json")
    config = json.loads(pathlib.Path(file).read_bytes())
    if "architecture" in config:
        return _read_timm(f"{source}:{name}", config, size)
    return _read_transformers(name, config.get("vision_config", config))


def _library(name: str) -> Any:
    return require(name, "pretrained", "It")


def _timm_model(config: dict[str, Any], size: int | None, source: str | None = None) -> nn.Module:
    timm, architecture, arguments = _library("timm"), config["architecture"], config["model_args"]
    if architecture not in timm.list_models():
        raise ConfigError(f"timm {timm.__version__} has no architecture {architecture!r}.")
    if unknown := sorted(arguments.keys() - _TIMM_ARGUMENTS):
        raise ConfigError(f"Its model_args set {unknown[0]!r}, which is not supported.")
    arguments = arguments | {"num_classes": 0}
    if config["fixed_size"]:
        arguments["img_size"] = size or config["fixed_size"]
    return timm.create_model(source or architecture, pretrained=bool(source), **arguments)


def _read_timm(source: str, saved: dict[str, Any], size: int | None) -> tuple[Backbone, StateDict]:
    own = saved.get("pretrained_cfg", saved)
    config = {"architecture": saved["architecture"], "model_args": saved.get("model_args") or {}}
    config["fixed_size"] = own["input_size"][1:] if own.get("fixed_input_size") else None
    model = _timm_model(config, size, source)
    data = _library("timm.data").resolve_data_config(own)
    crop = list(data["input_size"][1:])
    sides = [math.floor(side / data["crop_pct"]) for side in crop]
    resize = sides[0] if data["crop_mode"] == "center" and sides[0] == sides[1] else sides
    scaling = list(data["mean"]), list(data["std"])
    return Backbone("timm", config, resize, crop, data["interpolation"], *scaling), model.state_dict()


def _transformers_config(saved: dict[str, Any]) -> Any:
    """A config with the settings of its own family, and none of those that all families have."""
    transformers, family = _library("transformers"), saved.get("model_type")
    if family not in _TRANSFORMERS:
        known = ", ".join(name.removesuffix("_vision_model") for name in _TRANSFORMERS)
        raise ConfigError(
            f"Its model_type is {family!r}, and only {known} and timm's models are supported. A model's own "
            "code is never run. For any other, write an encoder that loads it."
        )
    own = transformers.AutoConfig.for_model(family).to_dict().keys()
    own -= transformers.PreTrainedConfig().to_dict().keys()
    return transformers.AutoConfig.for_model(family, **{k: v for k, v in saved.items() if k in own})


def _transformers_options(config: Any) -> dict[str, Any]:
    options = {"trust_remote_code": False, "dtype": torch.get_default_dtype()}
    # Most of ViT's files have no weights for its pooling layer.
    return options | ({"add_pooling_layer": False} if config.model_type == "vit" else {})


def _read_transformers(name: str, saved: dict[str, Any]) -> tuple[Backbone, StateDict]:
    transformers, config = _library("transformers"), _transformers_config(saved)
    settings = json.loads(config.to_json_string(use_diff=False))
    processors = _library("transformers.models.auto.image_processing_auto").AutoImageProcessor
    processor = processors.from_pretrained(name, trust_remote_code=False)
    model, report = transformers.AutoModel.from_pretrained(
        name, config=config, output_loading_info=True, **_transformers_options(config)
    )
    if missing := sorted(report["missing_keys"]):
        raise ConfigError(f"Its files have no weights for {missing[0]}.")
    return Backbone("transformers", settings, *_preprocessing(processor.to_dict())), model.state_dict()


def _preprocessing(steps: dict[str, Any]) -> tuple[Any, Any, str, list[float], list[float]]:
    """The last fields of a `Backbone`, from the settings of an image processor."""

    def sides(size: dict[str, int]) -> Any:
        return size.get("shortest_edge") or [size["height"], size["width"]]

    resize, crop = sides(steps["size"]), sides(steps["crop_size"]) if steps.get("do_center_crop") else None
    if share := steps.get("crop_pct"):  # ConvNeXt's rule, which ResNet and RegNet follow.
        resize, crop = (int(resize / share), [resize] * 2) if resize < 384 else ([resize] * 2, None)
    if not steps["do_resize"] or steps["resample"] not in _FILTERS:
        raise ConfigError("Its image processor must resize images, by bilinear or bicubic interpolation.")
    unit = 255 * (steps["rescale_factor"] if steps["do_rescale"] else 1)
    mean, std = (steps["image_mean"], steps["image_std"]) if steps["do_normalize"] else ([0] * 3, [1] * 3)
    return resize, crop, _FILTERS[steps["resample"]], [m / unit for m in mean], [s / unit for s in std]
