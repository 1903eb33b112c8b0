"""One row of the feature matrix: it trains, is stopped, resumes, acts and exports."""

import types

import lightning as L
import numpy as np
import torch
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
from tests.helpers import AGENTS, assert_same, fit, tensors_in, tiny, weights
from tests.toys import Everything

EXTENSIONS = {
    "imitation": lambda env: Imitation([demonstration(env)], hidden=[4]),
    "rnd": lambda env: RND(hidden=[4], features=4),
    "shift": lambda env: RandomShift(2),
    "reset": lambda env: PeriodicReset(every=4),
    "noise": lambda env: CorrelatedNoise(),
    "lagrangian": lambda env: Lagrangian(limit=1, rate=1),
}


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


def resume_halfway(make_agent, env, ranks, on_device, **options):
    """The Trainers of an unbroken fit and of one from its half.ckpt, which end alike on every rank.

    Unlike `check_resume`, this resumes from a fit that went on, and so needs only two.
    """
    trainers = []
    for path in (None, "half.ckpt"):
        given = {"devices": ranks, "callbacks": [Halfway()], "enable_checkpointing": False}
        given |= on_device(ranks) if on_device else {}
        _, trainer = fit(agent := make_agent(), env, 192, path, given, **options)
        assert trainer.world_size == ranks
        assert_same(agent, trainer.strategy.broadcast(tensors_in(agent)))
        trainers.append(trainer)
    assert_same(*(trainer.lightning_module for trainer in trainers))
    return trainers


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
    data |= {"val_episodes": 2, "test_episodes": 2, "info_metrics": {"paid": "sum"}}

    def make_agent():
        extensions = [make(Everything(**env)) for part, make in EXTENSIONS.items() if row[part]]
        return tiny(name, extensions=extensions, **options)[0]

    _, trainer = resume_halfway(make_agent, Everything, ranks, on_device, **tiny(name)[2] | data | placement)
    agent, validated = trainer.lightning_module, dict(trainer.callback_metrics)
    # Returns are the env's own, whatever normalisers, extensions and hindsight make of its rewards.
    assert np.isclose(validated["val/return"].item(), validated["val/paid"].item())
    (tested,) = trainer.test(agent, trainer.datamodule, verbose=False)
    assert np.isclose(tested["test/return"], tested["test/paid"])
    half = RLModule.load_from_checkpoint("half.ckpt")
    assert not torch.equal(weights(half), weights(agent).cpu())
    observation, info = (env := Everything(**env)).reset(seed=0)
    env.step(half.act(observation, action_mask=info["legal"] if row["mask"] else None, state={}))
    if row["export"] and trainer.is_global_zero and not on_device:
        export("half.ckpt", "policy.pt2", values=True)  # It compares the graph with `act`.
