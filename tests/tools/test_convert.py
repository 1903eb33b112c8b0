"""Stable-Baselines3's own files, converted, beside its own `predict`."""

import base64
import json
import pathlib
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecNormalize

from lightning_rl import RLCLI, SAC, RLError, RLModule, convert
from lightning_rl.cli.main import main
from lightning_rl.core import configs
from lightning_rl.tools import sb3_models
from tests.helpers import REPLAY, ROLLOUT, fit, weights
from tests.internals import internals
from tests.toys import Any

SEEN, BOX, CHOICE = (
    spaces.Box(-5, 5, (3,)),
    spaces.Box(np.float32([2, -1]), np.float32([10, 1])),
    spaces.Discrete(4),
)


def saved(name, env, **options):
    options |= {} if name in ("PPO", "A2C", "TRPO") else {"buffer_size": 100}
    model = getattr(sb3_contrib if name == "TRPO" else sb3, name)(
        "MlpPolicy", env, seed=0, device="cpu", **options
    )
    with torch.no_grad():  # A new policy's outputs are all near 0.
        for parameter in model.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save("model")
    return model


def assert_alike(model, normalize=lambda seen: seen):
    agent = RLModule.load_from_checkpoint("a.ckpt")
    model.observation_space.seed(0)
    probes = [model.observation_space.sample() for _ in range(40)]
    theirs = np.array([model.predict(normalize(seen), deterministic=True)[0] for seen in probes])
    assert len(np.unique(theirs, axis=0)) > 1
    assert np.array([agent.act(seen) for seen in probes]) == pytest.approx(theirs, abs=1e-5)
    return agent


@pytest.mark.parametrize(
    ("name", "seen", "action", "policy"),
    [
        ("PPO", SEEN, BOX, {}),
        ("PPO", spaces.Discrete(9), CHOICE, {"net_arch": {"pi": [8], "vf": [5, 6]}}),
        ("PPO", spaces.MultiDiscrete([3, 4]), spaces.MultiDiscrete([2, 3]), {"net_arch": []}),
        ("PPO", spaces.MultiBinary(5), spaces.MultiBinary(3), {"activation_fn": torch.nn.ELU}),
        ("A2C", spaces.Box(0, 255, (4,), np.uint8), CHOICE, {}),
        ("A2C", spaces.Box(-1, 1, (2, 3), np.float64), BOX, {"log_std_init": -2}),
        ("SAC", SEEN, BOX, {"net_arch": {"pi": [16, 8], "qf": [12]}}),
        ("TD3", SEEN, BOX, {"net_arch": [16, 8]}),
        ("DDPG", SEEN, BOX, {"net_arch": [16]}),
        ("DQN", SEEN, CHOICE, {}),
        ("PPO", spaces.Box(0, 255, (1, 4, 4), np.uint8), BOX, {}),
        ("PPO", spaces.Box(0, 255, (1, 4, 4), np.uint8), CHOICE, {"normalize_images": False}),
        ("DQN", spaces.Box(0, 9, (1, 4, 4), np.uint8), CHOICE, {}),
        ("PPO", spaces.Box(0, 1, (5,), bool), BOX, {}),
        ("PPO", spaces.Box(-9, 9, (3,), np.int64), BOX, {"activation_fn": torch.nn.LeakyReLU}),
        ("TRPO", SEEN, BOX, {}),
    ],
)
def test_a_model_acts_alike(name, seen, action, policy):
    model = saved(name, Any(seen, action), policy_kwargs=policy, gamma=0.9)
    convert("model.zip", "a.ckpt")
    assert assert_alike(model).gamma == 0.9


def test_values_are_carried_over_too():
    model, seen = saved("PPO", Any(SEEN, BOX)), torch.linspace(-2, 2, 12).reshape(4, 3)
    convert("model", "a.ckpt")
    ours = RLModule.load_from_checkpoint("a.ckpt").predict(seen)["value"]
    assert torch.allclose(ours.flatten(), model.policy.predict_values(seen).flatten(), atol=1e-5)


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_converted_model_tests_and_trains_on(name, capsys):
    saved(name, gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [8]})
    main(["convert", "model.zip", "--output", "a.ckpt", "--env", "Pendulum-v1"])
    main(["test", "--ckpt_path", "a.ckpt", "--data.test_episodes", "1"])
    assert "test/return" in capsys.readouterr().out
    agent = RLModule.load_from_checkpoint("a.ckpt")
    before = weights(agent)
    fit(agent, "Pendulum-v1", 64, **ROLLOUT if agent.on_policy else REPLAY)
    assert 0 < (weights(agent) - before).abs().max() < 0.05


@pytest.mark.parametrize(
    ("name", "options"), [("PPO", {}), ("SAC", {"clip_obs": 1}), ("A2C", {"clip_obs": 50, "epsilon": 0.1})]
)
def test_vec_normalize(name, options):
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0), **options)
    model = saved(name, env, **{"n_steps": 64, "n_epochs": 1} if name == "PPO" else {}).learn(64)
    model.save("model")
    if name != "SAC":
        with pytest.raises(RLError, match="trained under VecNormalize"):
            convert("model.zip", "a.ckpt")
    np.savez("obs.npz", **(moments := {"mean": env.obs_rms.mean, "var": env.obs_rms.var}))
    with pytest.raises(RLError, match="must hold mean, var, clip_obs and epsilon"):
        convert("model.zip", "a.ckpt", statistics="obs.npz")
    np.savez("obs.npz", **moments, clip_obs=env.clip_obs, epsilon=env.epsilon)
    convert("model.zip", "a.ckpt", statistics="obs.npz")
    assert_alike(model, env.normalize_obs)
    if name == "SAC":  # Training goes on with the same limit.
        warm = SAC(init_from="a.ckpt")
        fit(warm, "Pendulum-v1", 44, **REPLAY)
        assert warm.policy.normalizer({"observation": torch.full((1, 3), 99.0)}).tolist() == [[1, 1, 1]]


def test_an_off_policy_model_that_shows_vec_normalize_needs_statistics():
    def env():
        return make_vec_env(lambda: Any(spaces.Box(90, 110, (2,)), CHOICE))

    saved("DQN", VecNormalize(env())).learn(8).save("model")
    with pytest.raises(RLError, match="trained under VecNormalize"):
        convert("model.zip", "a.ckpt")
    saved("DQN", env()).learn(8).save("model")
    assert "VecNormalize, if it was used" in convert("model.zip", "a.ckpt")


def test_a_conversion_that_acts_otherwise_is_not_written(monkeypatch):
    saved("DQN", Any(spaces.Box(0, 255, (4,), np.uint8), CHOICE))
    monkeypatch.setattr(sb3_models, "_for_our_inputs", lambda layer, *_: layer)
    with pytest.raises(RLError, match="differs from the model"):
        convert("model.zip", "a.ckpt")
    assert not pathlib.Path("a.ckpt").exists()


@pytest.mark.parametrize(("frequency", "ratio"), [(256, 0.5), ((512, "step"), 0.25), ((1, "episode"), 1)])
def test_the_rate_of_updates_is_carried_over(frequency, ratio):
    saved("DQN", Any(SEEN, CHOICE), train_freq=frequency, gradient_steps=128)
    said = convert("model.zip", "a.ckpt")
    assert torch.load("a.ckpt")["lightning_rl"]["data"]["init_args"]["updates_per_frame"] == ratio
    assert ("train_freq" in said) == (ratio == 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PPO", {}),
        ("PPO", {"policy_kwargs": {"optimizer_class": torch.optim.AdamW}}),
        ("A2C", {}),
        ("A2C", {"use_rms_prop": False}),
        ("DQN", {"policy_kwargs": {"optimizer_kwargs": {"betas": (0.5, 0.9), "weight_decay": 0.1}}}),
    ],
)
def test_the_optimizer_is_carried_over(name, options):
    theirs = saved(name, Any(SEEN, CHOICE), **options).policy.optimizer
    said = convert("model.zip", "a.ckpt").splitlines()
    assert [line for line in said if "the state of the" not in line and "VecNormalize" not in line] == []
    (ours,) = RLModule.load_from_checkpoint("a.ckpt").configure_optimizers()
    assert type(ours) is type(theirs)
    for key in theirs.defaults.keys() & {"lr", "eps", "betas", "alpha", "weight_decay"}:
        assert ours.defaults[key] == pytest.approx(theirs.defaults[key])


@pytest.mark.parametrize(
    ("name", "action", "options", "named"),
    [
        ("TRPO", BOX, {}, "TRPO"),
        ("A2C", BOX, {"policy_kwargs": {"optimizer_class": RMSpropTFLike}}, "RMSpropTFLike"),
        ("PPO", spaces.Box(-3, 3, (2,), np.int64), {}, "rounded"),
        ("SAC", BOX, {"replay_buffer_kwargs": {"handle_timeout_termination": False}}, "handle_timeout"),
    ],
)
def test_what_is_not_carried_over_is_named(name, action, options, named):
    saved(name, Any(SEEN, action), **options)
    assert named in convert("model.zip", "a.ckpt")
    assert type(RLModule.load_from_checkpoint("a.ckpt")).__name__ == name.replace("TRPO", "PPO")


@pytest.mark.parametrize("source", ["model.zip", "ppo.yml"])
def test_an_existing_file_is_not_replaced(source):
    saved("PPO", Any(SEEN, BOX))
    pathlib.Path("ppo.yml").write_text("CartPole-v1: {n_timesteps: 100}")
    pathlib.Path("mine").write_text("trained for a week")
    with pytest.raises(RLError, match="mine exists already"):
        convert(source, "mine")
    assert pathlib.Path("mine").read_text() == "trained for a week"


class Touch:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("unpickled"),)


def test_nothing_is_unpickled():
    model = saved("PPO", Any(SEEN, BOX))
    with zipfile.ZipFile("model.zip") as old, zipfile.ZipFile("other.zip", "w") as new:
        data = json.loads(old.read("data"))
        for value in (
            value for value in data.values() if isinstance(value, dict) and ":serialized:" in value
        ):
            value[":serialized:"] = base64.b64encode(pickle.dumps(Touch())).decode()
        for name in old.namelist():
            new.writestr(name, json.dumps(data) if name == "data" else old.read(name))
    convert("other.zip", "a.ckpt")
    assert_alike(model)
    assert not pathlib.Path("unpickled").exists()


def test_what_cannot_act_alike_is_refused():
    saved("SAC", Any(SEEN, BOX), use_sde=True)
    with pytest.raises(RLError, match="use_sde"):
        convert("model.zip", "a.ckpt")
    saved("DQN", Any(SEEN, CHOICE), policy_kwargs={"activation_fn": torch.nn.PReLU})
    with pytest.raises(RLError, match="PReLU"):
        convert("model.zip", "a.ckpt")
    saved("DQN", Any(SEEN, CHOICE))
    with pytest.raises(RLError, match="env does not fit"):
        convert("model.zip", "a.ckpt", env="CartPole-v1")
    pathlib.Path("model.zip").write_text("text")
    with pytest.raises(RLError, match="no model that Stable-Baselines3 has saved"):
        convert("model.zip", "a.ckpt")
    assert not pathlib.Path("a.ckpt").exists()


ZOO = """
Pendulum-v1: &base
  n_envs: 2
  n_timesteps: !!float 1e5
  policy: 'MlpPolicy'
  n_steps: 16
  n_epochs: 3
  learning_rate: lin_1e-3
  normalize: "{'norm_obs': True, 'norm_reward': False}"
  sde_sample_freq: 4
  policy_kwargs: "dict(ortho_init=False, activation_fn=nn.ReLU, net_arch=dict(pi=[8], vf=[9]))"
CartPole-v1:
  <<: *base
  frame_stack: 3
"""


def test_a_zoo_entry_becomes_a_config_that_runs():
    pathlib.Path("ppo.yml").write_text(ZOO)
    assert convert("ppo.yml", "c.yaml", env="CartPole-v1") == "Not carried over: sde_sample_freq: 4"
    assert configs.read("c.yaml")["data"]["total_frames"] == 100_000
    words = "fit --config c.yaml --data.total_frames 64 --data.val_episodes 0 --data.test_episodes 0"
    cli = RLCLI(args=words.split())
    agent, settings = cli.model, internals(cli.datamodule).settings
    assert (settings.frames_per_cycle, settings.passes, agent.spec.observation.shape) == (32, 3, (3, 4))
    wanted = {"lr": {"start": 1e-3, "end": 0}, "hidden": [8], "orthogonal_init": False}
    wanted |= {"normalize_observations": True, "normalize_rewards": False}
    assert {name: agent.hparams[name] for name in wanted} == wanted
    with pytest.raises(RLError, match="Did you mean CartPole-v1"):
        convert("ppo.yml", "d.yaml", env="Cartpole-v1")


def test_a_zoo_dqn_counts_its_target_in_updates():
    entry = "n_timesteps: 100, train_freq: 8, gradient_steps: 2, target_update_interval: 600"
    pathlib.Path("dqn.yml").write_text(f"CartPole-v1: {{{entry}}}")
    convert("dqn.yml", "c.yaml")
    config = configs.read("c.yaml")
    assert (config["model"]["init_args"]["target_every"], config["data"]["updates_per_frame"]) == (150, 0.25)
