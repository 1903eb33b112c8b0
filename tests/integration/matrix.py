"""One row of the feature matrix: it trains, is stopped, resumes, acts and exports."""

import types

import gymnasium as gym
import lightning as L
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from lightning.pytorch.strategies import DDPStrategy

from lightning_rl import (
    RND,
    CorrelatedNoise,
    Imitation,
    Lagrangian,
    PeriodicReset,
    RandomShift,
    RLModule,
    export,
)
from tests.helpers import AGENTS, digest, fit, tiny

EXTENSIONS = {
    "imitation": lambda env: Imitation([demonstration(env)], hidden=[4]),
    "rnd": lambda env: RND(hidden=[4], features=4),
    "shift": lambda env: RandomShift(2),
    "reset": lambda env: PeriodicReset(every=4),
    "noise": lambda env: CorrelatedNoise(),
    "lagrangian": lambda env: Lagrangian(limit=1, rate=1),
}


class Everything(gym.Env):
    def __init__(self, continuous, pixels, masked):
        goal, self.masked = spaces.Box(0, 1, (2,)), masked
        parts = {"achieved_goal": goal, "desired_goal": goal}
        parts["deep"] = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict(flags=spaces.MultiBinary(2))])
        parts |= {"image": spaces.Box(0, 255, (2, 6, 6), np.uint8)} if pixels else {}
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Box(2, 10, (2,)) if continuous else spaces.Discrete(3)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def emit(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.legal = np.arange(3) != self.np_random.integers(3)
        return self.observation_space.sample(), {"legal": self.legal, "cost": self.np_random.random()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.emit()

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.masked or self.legal[action]
        observation, info = self.emit()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, reward, *(self.np_random.random(2) < 0.08), info


def demonstration(env):
    env.action_space.seed(0)
    samples = [env.reset(seed=seed)[0] for seed in range(6)]
    observations = concatenate(env.observation_space, samples, create_empty_array(env.observation_space, 6))
    actions, never = np.array([env.action_space.sample() for _ in range(5)]), np.zeros(5, bool)
    ends = {"terminations": never, "truncations": never}
    return types.SimpleNamespace(observations=observations, actions=actions, rewards=np.zeros(5), **ends)


class Halfway(L.Callback):
    def on_train_batch_end(self, trainer, agent, *_):
        if agent.frames == 128:
            trainer.save_checkpoint("half.ckpt")


def on_gpu(ranks):
    # NCCL refuses two ranks on one GPU, so they share it through gloo.
    shared = DDPStrategy(parallel_devices=[torch.device("cuda", 0)] * 2, process_group_backend="gloo")
    strategy = shared if ranks > 1 else "auto"
    return {"accelerator": "cuda", "devices": 1, "strategy": strategy, "deterministic": True}


def check(row, on_device=None, **placement):
    """`on_device` maps a number of ranks to the Trainer's options for an accelerator."""
    name, ranks = row["agent"], 1 + row["ddp"]
    continuous = (AGENTS[name][1] or row["noise"]) and not row["mask"]
    options = {"share_encoder": row["shared"], "compile": row["compile"], "n_step": 1 + row["n_step"]}
    options |= dict.fromkeys(("normalize_observations", "normalize_rewards"), row["normalize"])
    options |= {
        "memory": row["memory"] and {"class": row["memory"], "features": 4},
        "sequence_length": 2,
        "burn_in": 1,
    }
    if row["memory"] == "Attention":
        options["memory"] |= {"window": 3, "heads": 2}
    options["encoders"] = {"image": {"class": "NatureCNN", "features": 4}} if row["pixels"] else {}
    if row["privileged"]:
        options["actor_keys"] = ["desired_goal", "deep", *["image"] * bool(row["pixels"])]
    env = {"continuous": continuous, "pixels": row["pixels"], "masked": row["mask"]}
    data = {"env_kwargs": env, "num_envs": 2, "action_mask": "legal" if row["mask"] else None}
    data |= {
        "workers": int(row["collection"] == "workers"),
        "asynchronous": row["collection"] == "asynchronous",
    }
    data |= {"priority_alpha": 0.6 * row["priorities"], "hindsight": 0.5 * row["hindsight"]}
    data |= {"buffer_dir": "replay" if row["on_disk"] else None, "compact_images": row["pixels"] == "compact"}
    data |= {} if name == "PPO" else {"buffer_size": 100}
    digests = []
    for path in (None, "half.ckpt"):
        extensions = [make(Everything(**env)) for part, make in EXTENSIONS.items() if row[part]]
        agent, _, sizes = tiny(name, extensions=extensions, **options)
        trainer = {"devices": ranks, "callbacks": [Halfway()], "enable_checkpointing": False}
        trainer |= on_device(ranks) if on_device else {}
        sizes |= {"val_episodes": 2, "test_episodes": 2}
        module, trainer = fit(agent, Everything, 192, path, trainer, **sizes | data | placement)
        digests += [digest(agent), trainer.strategy.broadcast(digest(agent))]
    assert len(set(digests)) == 1
    assert trainer.callback_metrics["val/return"] < 0
    assert trainer.test(agent, module, verbose=False)[0]["test/return"] < 0
    half = RLModule.load_from_checkpoint("half.ckpt")
    assert digest(half) != digests[0]
    observation, info = (env := Everything(**env)).reset(seed=0)
    env.step(half.act(observation, action_mask=info["legal"] if row["mask"] else None, state={}))
    if row["export"] and trainer.is_global_zero and not on_device:
        export("half.ckpt", "policy.pt2", values=True)  # It compares the graph with `act`.
