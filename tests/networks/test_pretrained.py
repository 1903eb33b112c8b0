"""`Pretrained` gives the libraries' own features, and its checkpoints need no other file."""

import dataclasses
import functools
import json
import pathlib
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image

from lightning_rl import DQN, PPO, Pretrained, RLError, RLModule, export
from lightning_rl.cli.main import main
from lightning_rl.specs import Space
from tests import toys
from tests.helpers import ROLLOUT, SMALL, assert_same, built, data_for, fit, mostly_slow, trainer, weights

transformers = pytest.importorskip("transformers")

BLOCKS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BLOCKS |= {"image_size": 16, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1]}
#: A tiny config for each family.
FAMILIES = {
    "resnet": STAGES | {"embedding_size": 4},
    "regnet": STAGES | {"embedding_size": 4, "groups_width": 4},
    "vit": BLOCKS | {"hidden_dropout_prob": 0.5},
    "swin": {"image_size": 16, "embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 2},
    **dict.fromkeys(["convnext", "convnextv2"], STAGES | {"num_stages": 2}),
    **dict.fromkeys(["dinov2", "dinov2_with_registers", "dinov3_vit"], BLOCKS),
    **dict.fromkeys(["clip_vision_model", "siglip_vision_model"], BLOCKS),
}
PROCESSOR = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 19}, "crop_size": 16}
PROCESSOR |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
PICTURE = functools.partial(toys.Picture, shape=(12, 12, 3))


def saved_model(family="resnet"):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family]))
    model.save_pretrained("model")
    pathlib.Path("model/preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model.eval()


def pretrained(name="model", **options):
    return {"encoders": {"image": {"class": "Pretrained", "name": name, **options}}}


def encoder(shape, name="model", dtype=np.uint8, **options):
    return Pretrained(Space.of(spaces.Box(0, 255, shape, dtype), "observation"), name, **options)


def photos(height, width):
    """`[2, height, width, 3]` bytes with shapes at several scales."""
    coarse = np.random.default_rng(0).integers(256, size=(2, 7, 9, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(image).resize((width, height)) for image in coarse])


def processed(name, images):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name)
    return processor([*map(Image.fromarray, images)], return_tensors="pt")["pixel_values"]


def pooled(model, inputs):
    outputs = model(pixel_values=inputs)
    return (
        outputs.last_hidden_state[:, 0]
        if model.config.model_type == "vit"
        else outputs.pooler_output.flatten(1)
    )


def assert_near(ours, theirs, share):
    assert (ours - theirs).norm() < share * theirs.norm()


@pytest.mark.parametrize("family", mostly_slow(list(FAMILIES), ["resnet", "vit"]))
def test_features_are_those_of_the_library(family):
    model = saved_model(family)
    for sides in ((12, 12), (40, 57)):
        images, ours = photos(*sides), encoder((*sides, 3), frozen=False).train()
        inputs = ours.preprocess(torch.from_numpy(images))
        # The library rounds to bytes after each axis, and the smallest deviation is 0.2.
        torch.testing.assert_close(inputs, processed("model", images), rtol=0, atol=1.2 / 255 / 0.2)
        torch.testing.assert_close(ours(torch.from_numpy(images)), pooled(model, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224"]
)
def test_a_model_of_transformers_from_the_hub(name):
    images, model = photos(96, 130), transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        ours, inputs = encoder((96, 130, 3), name), processed(name, images)
        assert_near(ours.preprocess(torch.from_numpy(images)), inputs, 0.01)
        torch.testing.assert_close(ours.backbone.features(ours.model, inputs), pooled(model, inputs))


@pytest.mark.slow
def test_a_model_of_timm_from_the_hub():
    timm, name = pytest.importorskip("timm"), "timm/resnet18.a1_in1k"
    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = photos(96, 130)
    ours, inputs = encoder((96, 130, 3), name), torch.stack([transform(Image.fromarray(i)) for i in images])
    torch.testing.assert_close(
        ours.preprocess(torch.from_numpy(images)), inputs, rtol=0, atol=1.2 / 255 / 0.22
    )
    torch.testing.assert_close(ours.model(inputs), model(inputs))


@pytest.mark.slow
def test_a_model_of_timm_from_a_folder_at_another_size():
    timm = pytest.importorskip("timm")
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("test_vit"), "model", safe_serialization=True)
    _, fitted = fit(agent := PPO(**pretrained(size=32), **SMALL), PICTURE, 32, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    shutil.rmtree("model")
    assert_same(RLModule.load_from_checkpoint("a.ckpt"), agent)
    assert export("a.ckpt", "policy.onnx")
    (backbone,) = (part.backbone for part in agent.modules() if isinstance(part, Pretrained))
    for change in (
        {"architecture": "hf-hub:timm/resnet18.a1_in1k"},
        {"model_args": {"checkpoint_path": "a"}},
    ):
        with pytest.raises(RLError, match=r"no architecture|not supported"):
            dataclasses.replace(backbone, config=backbone.config | change).build(None)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_of_a_model_for_images_and_text_only_the_first_half_is_taken(family):
    saved_model()
    text = {key: value for key, value in BLOCKS.items() if key not in ("image_size", "patch_size")}
    config = transformers.AutoConfig.for_model(family, vision_config=BLOCKS, text_config=text)
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained("model")
    ours, images = encoder((12, 12, 3)), torch.from_numpy(photos(12, 12))
    torch.testing.assert_close(ours(images), pooled(model.vision_model, ours.preprocess(images)))


def test_every_layout_gives_the_features_of_its_frames():
    saved_model()
    colour = torch.from_numpy(photos(12, 14))
    grey, one = colour[..., 0], encoder((12, 14, 3))
    of_colour, of_grey = one(colour), one(grey[..., None].expand(-1, -1, -1, 3))
    first = colour.movedim(-1, 1)
    layouts = [(first, of_colour), (grey, of_grey), (grey[..., None], of_grey), (grey[:, None], of_grey)]
    layouts += [(x[None], of_colour.view(1, -1)) for x in (colour, first, first.flatten(0, 1))]
    layouts += [(x[None], of_grey.view(1, -1)) for x in (grey, grey.movedim(0, -1), grey[..., None])]
    layouts += [(grey[None, [0, 1, 0], None], of_grey[[0, 1, 0]].view(1, -1))]
    for images, features in layouts:
        torch.testing.assert_close(encoder(images.shape[1:])(images), features)


def test_cameras_share_a_frozen_model():
    saved_model()
    image = spaces.Box(0, 255, (12, 12, 3), np.uint8)
    agent = built(DQN(**pretrained()), spaces.Dict(image=spaces.Dict(a=image, b=image)), spaces.Discrete(2))
    assert sum(isinstance(module, Pretrained) for module in agent.modules()) == 1


def test_training_moves_weights_and_no_statistics_and_the_first_ratio_is_one():
    model, ratios = saved_model(), []

    class Noting(PPO):
        def loss(self, batch):
            ratios.append((self.actor(batch).log_prob(batch["action"]) - batch["action_log_prob"]).exp())
            return super().loss(batch)

    reset = {"class": "PeriodicReset", "every": 2, "keep": 0}
    agent = Noting(**pretrained(frozen=False), **SMALL, orthogonal_init=False, extensions=[reset], lr=1e-4)
    fit(agent, PICTURE, 64, microbatch_size=8, **ROLLOUT)
    torch.testing.assert_close(ratios[0], torch.ones_like(ratios[0]))
    actor, critic = (part.model for part in agent.modules() if isinstance(part, Pretrained))
    assert 0 < (weights(actor) - weights(model)).abs().max() < 1e-3
    assert not torch.equal(weights(actor), weights(critic))
    assert_same(dict(actor.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize("frozen", mostly_slow([True, False], [False]))
def test_a_checkpoint_needs_no_folder(frozen):
    def run(ckpt_path=None, **options):
        return fit(PPO(**pretrained(frozen=frozen), **SMALL), PICTURE, 64, ckpt_path, options, **ROLLOUT)[1]

    saved_model()
    whole, stopped = run(), run(max_steps=1)
    stopped.save_checkpoint("a.ckpt")
    shutil.rmtree("model")
    assert_same(run("a.ckpt").lightning_module, whole.lightning_module)
    assert_same(RLModule.load_from_checkpoint("a.ckpt"), old := stopped.lightning_module)
    agent, data = PPO(**pretrained(frozen=frozen), **SMALL), data_for(PICTURE, 1, test_episodes=1)
    trainer().test(agent, data, ckpt_path="a.ckpt", verbose=False)
    assert_same(agent, old)
    if frozen:
        main(["test", "--ckpt_path=a.ckpt", "--import=tests.toys", "--data.test_episodes=1"])
    warm = PPO(init_from="a.ckpt").build_networks(data)
    assert_same(warm.critic.encoder, old.actor.network.encoder)
    with pytest.raises(RLError, match="Give the name that it was saved under, 'model'"):
        trainer().test(PPO(**pretrained("moved"), **SMALL), data, ckpt_path="a.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "file", "precision"),
    [("resnet", "a.onnx", "bf16-true"), ("dinov2", "a.onnx", "32-true"), ("vit", "a.pt2", "bf16-true")],
)
def test_it_exports(family, file, precision):
    saved_model(family)
    _, fitted = fit(PPO(**pretrained(), **SMALL), PICTURE, 32, None, {"precision": precision}, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    shutil.rmtree("model")
    assert export("a.ckpt", file, values=True)  # It compares the file with the agent.


def test_a_checkpoint_makes_us_open_and_run_nothing():
    saved_model()
    fit(PPO(**pretrained(), **SMALL), PICTURE, 32, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    pathlib.Path("model/own.py").write_text("open('ran', 'w')")

    def load(change):
        checkpoint = torch.load("a.ckpt", weights_only=True)
        for key, value in [*checkpoint["state_dict"].items()]:
            if isinstance(value, dict) and "pretrained" in value:
                backbone = json.loads(value["backbone"])
                checkpoint["state_dict"][key] = change and value | {"backbone": json.dumps(change(backbone))}
        torch.save(checkpoint, "b.ckpt")
        return RLModule.load_from_checkpoint("b.ckpt")

    def setting(**more):
        return lambda backbone: backbone | {"config": backbone["config"] | more}

    with pytest.raises(RLError, match="does not hold that model"):
        load(None)  # The folder is there, and is not read.
    with pytest.raises(RLError, match="model_type is 'timm_backbone'"):
        load(setting(model_type="timm_backbone"))
    with pytest.raises(RLError, match="cannot be resized to 100000"):
        load(lambda backbone: backbone | {"resize": 100_000})
    agent = load(setting(auto_map={"AutoModel": "own.Model"}, name_or_path="model", attn_implementation="x"))
    (config,) = (part.model.config for part in agent.modules() if isinstance(part, Pretrained))
    assert not (hasattr(config, "auto_map") or config.name_or_path or pathlib.Path("ran").exists())


def test_mistakes_are_named():
    saved_model("vit")
    config = json.loads(pathlib.Path("model/config.json").read_text())

    def refused(words, shape=(12, 12, 3), **options):
        with pytest.raises(RLError, match=words):
            encoder(shape, **options)

    refused("needs a uint8 image", dtype=np.float32)
    refused("needs a name", name="")
    refused("no such folder", name="resnet18")
    refused("frozen must be true or false", frozen="no")
    refused("cannot use 'model'.*size", size=24)
    pathlib.Path("model/config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    refused("have no weights for")
    pathlib.Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {}}))
    refused("own code is never run")
