"""A Stable-Baselines3 zip as a checkpoint."""

import pathlib
import re
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from torch import Tensor, nn

import lightning_rl
from lightning_rl.checkpoint import arguments
from lightning_rl.checkpoint.format import SECTION, VERSION, pack
from lightning_rl.checkpoint.io import write
from lightning_rl.core import names
from lightning_rl.datamodule import RLDataModule
from lightning_rl.envs.factory import EnvFactory, named_by_user
from lightning_rl.errors import ConfigError
from lightning_rl.networks.bodies import StackedLinear
from lightning_rl.networks.normalizers import EPSILON
from lightning_rl.networks.target import Target
from lightning_rl.specs import EnvSpec, Space
from lightning_rl.tools.paths import PathLike
from lightning_rl.tools.sb3_check import check
from lightning_rl.tools.sb3_files import PICKLED, literals, read_model, read_space, read_statistics
from lightning_rl.tools.sb3_settings import ALGORITHMS, translate
from lightning_rl.trainer.agent import agent_internals

#: Each linear layer as `[outputs, inputs + 1]`, with the bias last.
Layers = list[Tensor]
#: The attributes that are no settings, or that follow from others.
_RECORDS = re.compile(
    r"_.*|.*(_space|_schedule|batch_norm_stats.*)|ep_\w+_buffer|policy_class|verbose|num_timesteps|start_time"
    r"|tensorboard_log|exploration_rate|sde_sample_freq|device"
)
#: The `policy_kwargs` that the weights reflect, or that change nothing in an MLP.
_IN_WEIGHTS = {":type:", PICKLED, "net_arch", "n_critics", "log_std_init", "use_sde", "normalize_images"}
_IN_WEIGHTS |= {"share_features_extractor"}


def convert_model(
    source: pathlib.Path, output: pathlib.Path, env: str | None, statistics: PathLike | None
) -> list[str]:
    """Write the checkpoint, and return what it lacks."""
    saved, weights, variables = read_model(source)
    algorithm = _algorithm(saved)
    spec = EnvSpec(read_space(saved, "observation"), read_space(saved, "action"))
    model, data, lost = _settings(algorithm, saved)
    actor, critics = _networks(algorithm, weights)
    model["hidden"] = [len(layer) for layer in actor[:-1]]
    if critics and (widths := [len(layer) for layer in critics[0][:-1]]) != model["hidden"]:
        model["critic_network"] = {"class": "MLP", "hidden": widths, "activation": model["activation"]}
    model |= {"critics": len(critics)} if algorithm in ("sac", "td3") else {}
    moments = read_statistics(statistics, saved, spec.observation)
    model |= {"normalize_observations": True} if moments else {}
    if statistics is None and "gae_lambda" not in saved:
        lost.append("VecNormalize, if it was used, which this zip does not say. Then give statistics.")
    if moments:
        lost.append(
            "the scaling of rewards, if VecNormalize had norm_reward. Then set model.normalize_rewards."
        )
    if spec.action.is_box and not spec.action.dtype.startswith("float"):
        lost.append(f"the fractions in the model's actions. Ours are rounded, as its {spec.action} asks.")
    divisor = _divisor(saved, spec.observation)
    if env is not None:
        data["env"] = named_by_user(env)
        with (factory := EnvFactory(data["env"]))(1) as made:
            if obstacle := spec.obstacle(own := factory.spec_of(made)):
                raise ConfigError(f"env does not fit the model: its {obstacle}.")
        is_same = (own.action, own.observation.dtype) == (spec.action, spec.observation.dtype)
        spec = own if is_same and own.observation.is_box else spec
    agent = getattr(lightning_rl, ALGORITHMS[algorithm].agent)(**model)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        agent_internals(agent).build_for(spec)
        _fill(agent, actor, critics, weights | variables, divisor)
    if moments:
        (normalizer,) = agent.policy.normalizer.by_key.values()
        variance = moments["var"] + moments["epsilon"] - EPSILON
        state = {"count": max(saved["num_timesteps"], 1), "clip": float(moments["clip_obs"])}
        normalizer.set_extra_state(state | {"mean": moments["mean"], "variance": variance})
        normalizer.commit(lightning_rl.Ranks())
    check(agent, weights, model["activation"], moments, divisor)
    agent_internals(agent).assign(frames=saved["num_timesteps"])
    data["total_frames"] = max(agent.frames, 1)
    section = {
        "version": VERSION,
        "agent": arguments.record(agent) | {"settings": {}},
        "data": {"class_path": names.dotted(RLDataModule), "init_args": data, "settings": {}},
        "session": None,
        "precision": "32-true",
        "resolved": {"seed": 0},
    }
    checkpoint = {"state_dict": pack(agent.state_dict()), SECTION: section, "epoch": 0, "global_step": 0}
    checkpoint |= {"pytorch-lightning_version": lightning.__version__, "hyper_parameters": agent.arguments}
    write(checkpoint, output.resolve())
    return [*lost, "the state of the optimizers" + ("" if agent.on_policy else " and of the target networks")]


def _algorithm(saved: Mapping[str, Any]) -> str:
    module = saved.get("policy_class", {}).get("__module__", "")
    family = re.fullmatch(r"stable_baselines3\.(common|sac|td3|dqn)\.policies", module)
    if not family:
        raise ConfigError(
            f"The model's policy is from {module}. Only PPO, A2C, SAC, TD3, DDPG and DQN convert."
        )
    options = saved.get("policy_kwargs", {})
    if "features_extractor_class" in options:
        raise ConfigError("The model has a features_extractor_class. Only an MlpPolicy without one converts.")
    if saved.get("use_sde") and (family[1] == "sac" or options.get("squash_output")):
        raise ConfigError("The model has use_sde with squashed actions, so no agent of ours would act alike.")
    if family[1] != "common":
        return family[1]
    return "ppo" if "batch_size" in saved else "a2c"  # TRPO has minibatches too, and is nearest to PPO.


def _divisor(saved: Mapping[str, Any], space: Space) -> float:
    """Stable-Baselines3 scales what it takes for an image, however small, and no other bytes."""
    is_image = (len(space.shape), space.dtype, space.low, space.high) == (3, "uint8", (0,), (255,))
    return 255 if is_image and saved.get("policy_kwargs", {}).get("normalize_images", True) else 1


def _layers(weights: Mapping[str, Tensor], *prefixes: str) -> Layers:
    found = (
        key[:-6] for prefix in prefixes for key in weights if re.fullmatch(rf"{prefix}(\.\d+)?\.weight", key)
    )
    return [torch.cat([weights[f"{name}weight"], weights[f"{name}bias"][:, None]], 1) for name in found]


def _networks(algorithm: str, weights: Mapping[str, Tensor]) -> tuple[Layers, list[Layers]]:
    """The actor, and each critic."""
    if other := [key for key in weights if re.search("features_extractor|shared_net", key)]:
        raise ConfigError(f"The model has layers such as {other[0]}. Only separate MLPs convert.")
    if algorithm in ("ppo", "a2c"):
        actor = _layers(weights, "mlp_extractor.policy_net", "action_net")
        return actor, [_layers(weights, "mlp_extractor.value_net", "value_net")]
    critics = [layers for i in range(len(weights)) if (layers := _layers(weights, f"critic.qf{i}"))]
    if algorithm == "sac":
        last = torch.cat(_layers(weights, "actor.mu", "actor.log_std"))
        return [*_layers(weights, "actor.latent_pi"), last], critics
    return _layers(weights, "q_net.q_net", "actor.mu"), critics


def _settings(algorithm: str, saved: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    given = {name: value for name, value in saved.items() if not _RECORDS.fullmatch(name)}
    policy = {k: v for k, v in given.pop("policy_kwargs", {}).items() if k not in _IN_WEIGHTS}
    notes = []
    if "cg_max_steps" in given:
        notes.append("the algorithm, TRPO. The policy is the same, and training goes on with PPO.")
        given |= dict.fromkeys(("vf_coef", "max_grad_norm", "target_kl"))  # They mean other things there.
    for name in ("clip_range", "clip_range_vf"):
        if constant := re.search(r"val=([\d.e-]+)", str(given.get(name))):
            given[name] = float(constant[1])
    if "train_freq" in given:
        found = literals(given["train_freq"])
        counts = [value for value in found if isinstance(value, int)]
        units = [value for value in found if value in ("step", "episode")]
        if counts and units:
            given["train_freq"] = (counts[0], units[0])
        else:
            notes.append(f"gradient_steps: {given.pop('gradient_steps')}, which depends on train_freq")
    for name in given.keys() & {"replay_buffer_class", "rollout_buffer_class"}:
        module = (given[name] or {}).get("__module__")
        given[name] = None if module == "stable_baselines3.common.buffers" else module
    lost = [name for name, value in given.items() if isinstance(value, dict) and PICKLED in value]
    for name in policy.keys() & {"activation_fn", "optimizer_class"}:
        policy[name] = policy[name].removeprefix("<class '").removesuffix("'>")
    # PReLU has weights of its own, and GLU halves a layer's width.
    if not re.fullmatch(
        r"(torch\.nn\.modules\.activation\.(?!PReLU|GLU)\w+)?", policy.get("activation_fn", "")
    ):
        raise ConfigError(
            f"The model's activation_fn is {policy['activation_fn']}. Only torch's plain activations convert."
        )
    given = {name: value for name, value in given.items() if name not in lost and value != {}}
    # An A2C that uses RMSprop has put it among its policy_kwargs.
    given |= {"policy_kwargs": policy} | ({"use_rms_prop": False} if algorithm == "a2c" else {})
    model, data, others = translate(algorithm, given)
    return model, data, [*notes, *(f"{name}, which is stored as a pickle" for name in lost), *others]


def _fill(
    agent: Any, actor: Layers, critics: list[Layers], tensors: Mapping[str, Tensor], divisor: float
) -> None:
    observation, action = agent.spec.observation, agent.spec.action
    for layers in (actor, *critics):
        layers[0] = _for_our_inputs(layers[0], observation, divisor)
    if isinstance(agent, lightning_rl.PPO) and action.is_box:
        head = agent.actor.head  # Theirs is in the env's units, and ours from -1 to 1.
        actor[-1][:, -1] -= head.scale.centre
        actor[-1] /= head.scale.radius[:, None]
        if tensors["log_std"].ndim == 1:
            head.log_std.copy_(tensors["log_std"] - head.scale.radius.log())
    elif action.kind == "MultiBinary":  # One logit for each switch there, and two here.
        actor[-1] = torch.stack([0 * actor[-1], actor[-1]], 1).flatten(0, 1)
    _write(agent.actor.network.body, [actor])
    if critics:
        _write(agent.critic.body, critics)
    if "log_ent_coef" in tensors:
        agent.log_temperature.copy_(tensors["log_ent_coef"].squeeze())
    for target in (module for module in agent.modules() if isinstance(module, Target)):
        target.network.load_state_dict(target.source.state_dict())


def _for_our_inputs(layer: Tensor, space: Space, divisor: float) -> Tensor:
    seen, rest = layer[:, : space.size], layer[:, space.size :]
    if space.kind == "MultiBinary":  # We read each switch as a one-hot pair.
        return torch.cat([torch.stack([0 * seen, seen], 2).flatten(1), rest], 1)
    is_scaled = space.is_box and space.dtype == "uint8"
    return torch.cat([seen * (max(*space.high, 1) / divisor), rest], 1) if is_scaled else layer


def _write(body: nn.Module, members: list[Layers]) -> None:
    ours = [layer for layer in body.modules() if isinstance(layer, nn.Linear | StackedLinear)]
    for layer, *theirs in zip(ours, *members, strict=True):
        both = torch.stack(theirs)
        layer.weight.copy_(both[0, :, :-1] if isinstance(layer, nn.Linear) else both[..., :-1].mT)
        layer.bias.copy_(both[..., -1].view_as(layer.bias))
