"""Stable-Baselines3's hyper-parameters as ours. docs/from-sb3.md has the table."""

import ast
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_rl.errors import ConfigError, suggestion


class Algorithm(NamedTuple):
    """Our agent for one of their algorithms, the defaults of its MLP, and its own defaults."""

    agent: str
    widths: list[int]
    activation: str
    defaults: dict[str, Any]


_ROLLOUT = {"gamma": 0.99, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_REPLAY = {"gamma": 0.99, "buffer_size": 10**6, "learning_starts": 100, "batch_size": 256, "tau": 0.005}
_REPLAY |= {"train_freq": 1, "gradient_steps": 1, "n_steps": 1}
_PPO = _ROLLOUT | {"learning_rate": 3e-4, "n_steps": 2048, "batch_size": 64, "n_epochs": 10}
_PPO |= {"gae_lambda": 0.95, "clip_range": 0.2}
_A2C = _ROLLOUT | {"learning_rate": 7e-4, "n_steps": 5, "gae_lambda": 1.0}
_DQN = _REPLAY | {"learning_rate": 1e-4, "batch_size": 32, "tau": 1.0, "train_freq": 4}
_DQN |= {"target_update_interval": 10_000}
ALGORITHMS = {
    "ppo": Algorithm("PPO", [64, 64], "Tanh", _PPO),
    "a2c": Algorithm("A2C", [64, 64], "Tanh", _A2C),
    "sac": Algorithm("SAC", [256, 256], "ReLU", _REPLAY | {"learning_rate": 3e-4, "ent_coef": "auto"}),
    "td3": Algorithm("TD3", [400, 300], "ReLU", _REPLAY | {"learning_rate": 1e-3}),
    "ddpg": Algorithm("DDPG", [400, 300], "ReLU", _REPLAY | {"learning_rate": 1e-3}),
    "dqn": Algorithm("DQN", [64, 64], "ReLU", _DQN),
}
_MODEL = {name: name for name in ("gamma", "tau", "gae_lambda", "max_grad_norm", "target_noise_clip")}
_MODEL |= {
    "learning_rate": "lr",
    "clip_range": "clip",
    "vf_coef": "value_coef",
    "clip_range_vf": "value_clip",
}
_MODEL |= {"normalize_advantage": "normalize_advantages", "policy_delay": "actor_every"}
_MODEL |= {"target_policy_noise": "target_noise"}
_DATA = {name: name for name in ("batch_size", "buffer_size", "learning_starts", "env_kwargs", "seed")}
_DATA |= {"n_epochs": "passes", "n_timesteps": "total_frames"}
_EPSILON = {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.05, "exploration_fraction": 0.1}


def zoo_config(
    algorithm: str, entries: Mapping[Any, Any], env: str | None
) -> tuple[dict[str, Any], list[str]]:
    """The config for one entry of an RL Zoo file, and what it leaves out."""
    entries = {str(name): entry for name, entry in entries.items()}
    if env is None and len(entries) == 1:
        (env,) = entries
    if not isinstance(entry := entries.get(env or ""), Mapping):
        hint = suggestion(env or "", entries) or f" The file has {', '.join(entries)}."
        raise ConfigError(f"env must name an entry of the file, got {env}.{hint}")
    if "n_timesteps" not in entry:
        raise ConfigError(f"The entry {env} has no n_timesteps.")
    try:
        model, data, lost = translate(algorithm, entry)
    except (TypeError, ValueError, SyntaxError, AttributeError) as error:
        raise ConfigError(f"The entry {env} holds a value that is not understood: {error}") from error
    if "log_std" in model:
        lost.append(
            "the unit of log_std_init: here it is half the range of an action, and there the env's own."
        )
    agent = {"class_path": ALGORITHMS[algorithm].agent, "init_args": model}
    return {"model": agent, "data": {"env": env} | data}, lost


def translate(algorithm: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The agent's arguments, the data's, and the settings that have no counterpart."""
    rest = ALGORITHMS[algorithm].defaults | {
        name: value for name, value in given.items() if value is not None
    }
    model = {ours: _schedule(rest.pop(name)) for name, ours in _MODEL.items() if name in rest}
    data = {ours: _whole(rest.pop(name)) for name, ours in _DATA.items() if name in rest}
    data["num_envs"] = envs = int(rest.pop("n_envs", 1))
    if algorithm in ("ppo", "a2c"):
        data["frames_per_cycle"] = cycle = int(rest.pop("n_steps")) * envs
        data["batch_size"] = min(data.get("batch_size", cycle), cycle)
        model["entropy_coef"] = rest.pop("ent_coef")
        model |= {"target_kl": 1.5 * rest.pop("target_kl")} if "target_kl" in rest else {}
    else:
        _replay(algorithm, rest, model, data)
    policy = _literal(rest.pop("policy_kwargs", {}))
    policy = {name: value for name, value in policy.items() if value is not None}
    _networks(algorithm, policy, model)
    if algorithm != "a2c" or not rest.pop("use_rms_prop", True) or "optimizer_class" in policy:
        _optimizer(algorithm, policy, model)
    normalize = _literal(rest.pop("normalize", False))
    for theirs, ours in (("norm_obs", "normalize_observations"), ("norm_reward", "normalize_rewards")):
        if normalize and (normalize is True or normalize.pop(theirs, True)):
            model[ours] = True
    if isinstance(normalize, dict):
        rest |= {f"normalize.{key}": value for key, value in normalize.items()}
    if frames := rest.pop("frame_stack", None):
        data["wrappers"] = [{"class": "FrameStackObservation", "stack_size": frames, "padding_type": "zero"}]
    rest |= {f"policy_kwargs.{key}": value for key, value in policy.items()}
    same: dict[str, Any] = {
        "policy": ("MlpPolicy", "MultiInputPolicy"),
        "use_sde": (False,),
        "use_sde_at_warmup": (False,),
    }
    same |= {"optimize_memory_usage": (False,), "target_update_interval": (1,), "target_entropy": ("auto",)}
    if rest.get("use_sde") and "log_std" in model:  # It then scales another kind of noise.
        rest["policy_kwargs.log_std_init"] = model.pop("log_std")
    lost = [f"{name}: {value}" for name, value in rest.items() if value not in same.get(name, ())]
    return model, data, lost


def _replay(algorithm: str, rest: dict[str, Any], model: dict[str, Any], data: dict[str, Any]) -> None:
    model["n_step"] = rest.pop("n_steps")
    frequency, updates = rest.pop("train_freq"), rest.pop("gradient_steps")
    count, unit = frequency if isinstance(frequency, (list, tuple)) else (frequency, "step")
    if unit != "step":
        rest["train_freq"] = f"{count} {unit}; there is one update for each frame instead"
        count, updates = 1, -1
    data["frames_per_cycle"] = cycle = count * data["num_envs"]
    data["updates_per_frame"] = ratio = 1.0 if updates < 0 else updates / cycle
    if algorithm == "dqn":
        start, end, fraction = (rest.pop(name, default) for name, default in _EPSILON.items())
        model |= {"double": False, "epsilon": {"start": start, "end": end, "fraction": fraction}}
        # Their target moves only between rounds of updates, so at most once in a cycle.
        model["target_every"] = max(round(max(rest.pop("target_update_interval"), cycle) * ratio), 1)
    elif algorithm == "sac":
        is_learnt = str(coefficient := rest.pop("ent_coef")).startswith("auto")
        first = str(coefficient).partition("_")[2] or 1 if is_learnt else coefficient
        model |= {"temperature": float(first), "learn_temperature": is_learnt}
        if rest.get("target_entropy", "auto") != "auto":
            model["target_entropy"] = float(rest.pop("target_entropy"))
    else:
        kind, model["exploration_noise"] = rest.pop("noise_type", "normal"), rest.pop("noise_std", 0.0)
        if "ornstein-uhlenbeck" in kind:
            rest["noise_type"] = (
                f"{kind}; the noise is Gaussian, unless you add the extension CorrelatedNoise"
            )


def _networks(algorithm: str, policy: dict[str, Any], model: dict[str, Any]) -> None:
    widths = policy.pop("net_arch", ALGORITHMS[algorithm].widths)
    if isinstance(widths, list) and len(widths) == 1 and isinstance(widths[0], dict):
        (widths,) = widths
    actor = widths["pi"] if isinstance(widths, dict) else widths
    critic: Any = widths.get("vf", widths.get("qf")) if isinstance(widths, dict) else widths
    model["hidden"] = list(actor)
    model["activation"] = policy.pop("activation_fn", ALGORITHMS[algorithm].activation).rpartition(".")[2]
    if critic != actor:
        model["critic_network"] = {"class": "MLP", "hidden": list(critic), "activation": model["activation"]}
    if algorithm in ("ppo", "a2c"):
        own = {"ortho_init": "orthogonal_init", "log_std_init": "log_std"}
    else:
        own = {"n_critics": "critics"}
    model |= {ours: policy.pop(theirs) for theirs, ours in own.items() if theirs in policy}


def _optimizer(algorithm: str, policy: dict[str, Any], model: dict[str, Any]) -> None:
    known = re.fullmatch(
        r"(?:(?:torch|th)\.)?optim\.(?:\w+\.)?(\w+)", policy.get("optimizer_class", "optim.Adam")
    )
    usual = {"eps": 1e-5} if algorithm in ("ppo", "a2c") and known and known[1] == "Adam" else {}
    if known and isinstance(policy.get("optimizer_kwargs", usual), dict):
        model["optimizer"] = {"class": known[1]} | policy.pop("optimizer_kwargs", usual)
        policy.pop("optimizer_class", None)


def _schedule(value: Any) -> Any:
    """The Zoo writes a linear decay to 0 as `lin_START`."""
    if not isinstance(value, str):
        return value
    return {"start": float(value[4:]), "end": 0} if value.startswith("lin_") else float(value)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and math.isfinite(value) else value


def _literal(value: Any) -> Any:
    """The Zoo writes some values as Python, which is read here without being run."""

    def read(node: Any) -> Any:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
            return {keyword.arg: read(keyword.value) for keyword in node.keywords}
        if isinstance(node, ast.Dict):
            return dict(zip(map(read, node.keys), map(read, node.values), strict=True))
        if isinstance(node, ast.List | ast.Tuple):
            return list(map(read, node.elts))
        try:
            return ast.literal_eval(node)
        except ValueError:
            return ast.unparse(node)

    if isinstance(value, str):
        return read(ast.parse(value.strip(), mode="eval").body)
    return dict(value) if isinstance(value, Mapping) else value
