"""Each extension beside the same agent without it. Scores are test results of the final weights."""

import argparse
import functools
import logging
import statistics
import types
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import lightning as L
import numpy as np
from extension_tasks import Fetch, Slow, SpeedLimit, swing_up

from lightning_rl import (
    DQN,
    PPO,
    RND,
    SAC,
    XQC,
    CorrelatedNoise,
    Imitation,
    Lagrangian,
    PeriodicReset,
    RandomShift,
    RLDataModule,
    RLModule,
)
from lightning_rl.trainer.data import data_internals

Scores = dict[str, float]
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}


class LateCosts(L.Callback):
    """Keeps the costs of training episodes in the last fifth of a run."""

    def __init__(self) -> None:
        self.costs: list[float] = []

    def on_train_batch_end(self, trainer: Any, agent: Any, *_: Any) -> None:
        cost = trainer.callback_metrics.pop("train/total_cost", None)
        if cost is not None and agent.frames > 0.8 * data_internals(trainer.datamodule).settings.total_frames:
            self.costs.append(cost.item())


def trainer(*callbacks: L.Callback) -> L.Trainer:
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return L.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet)


def score(agent: RLModule, env: Any, frames: int, seed: int, **options: Any) -> Scores:
    data = RLDataModule(
        env, total_frames=frames, seed=seed, **{"val_episodes": 0, "test_episodes": 50} | options
    )
    (fitted := trainer(late := LateCosts())).fit(agent, data)
    scores = {"seconds": fitted.callback_metrics["time/elapsed"].item()}
    tested = fitted.test(agent, data, verbose=False)[0]
    if late.costs:
        scores |= {"training cost": statistics.mean(late.costs), "test cost": tested["test/total_cost"]}
    return {"return": tested["test/return"]} | scores


def rnd(seed: int, used: bool) -> Scores:
    agent = PPO(extensions=[RND(scale={"start": 1.0, "fraction": 0.5})] * used, lr=1e-3, compile=True)
    sizes = {"num_envs": 16, "frames_per_cycle": 2048, "batch_size": 256, "passes": 8}
    return score(agent, "MountainCar-v0", 400_000, seed, **sizes)


def random_shift(seed: int, used: bool) -> Scores:
    encoders = {"observation": {"class": "NatureCNN", "features": 64}}
    options = {"gamma": 0.8, "lr": 1e-3, "hidden": [64], "target_every": 100, "double": False}
    agent = DQN(extensions=[RandomShift()] * used, encoders=encoders, epsilon=0.5, **options)
    sizes = {"num_envs": 4, "learning_starts": 1000, "test_episodes": 200}
    seen = score(agent, Fetch, 20_000, seed, env_kwargs={"layouts": (0, 30)}, **sizes)
    held_out = RLDataModule(
        Fetch, env_kwargs={"layouts": (30, 10**6)}, total_frames=20_000, seed=seed, **sizes
    )
    return {
        "return": trainer().test(agent, held_out, verbose=False)[0]["test/return"],
        "seen": seen["return"],
    }


def lagrangian(seed: int, used: bool) -> Scores:
    parts = [Lagrangian(limit=100)] * used
    agent = PPO(extensions=parts, log_std=-1, lr={"start": 5e-4}, compile=True, **NORMALIZED)
    sizes = {"num_envs": 4, "frames_per_cycle": 2048, "batch_size": 256, "test_episodes": 8}
    sizes["info_keys"] = ["total_cost"]
    return score(
        agent, "HalfCheetah-v5", 500_000, seed, wrappers=[functools.partial(SpeedLimit, speed=1.5)], **sizes
    )


def pendulum_episodes(policy: Callable[[np.ndarray], np.ndarray], seeds: range) -> list[Any]:
    env, episodes, never = gym.make("Pendulum-v1"), [], np.zeros(200, bool)
    for seed in seeds:
        observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
        for _ in range(200):
            actions.append(policy(observations[-1]))
            observation, reward, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
        columns = {"observations": observations, "actions": actions, "rewards": rewards}
        arrays = {name: np.array(column) for name, column in columns.items()}
        episodes.append(types.SimpleNamespace(**arrays, terminations=never, truncations=never))
    return episodes


def imitation(seed: int, used: bool) -> Scores:
    rng = np.random.default_rng(seed)
    anchors = {"expert": swing_up, "random": lambda _: rng.uniform(-2, 2, 1)}
    returns = {
        n: np.mean([e.rewards.sum() for e in pendulum_episodes(p, range(100))]) for n, p in anchors.items()
    }
    expert = pendulum_episodes(swing_up, range(1000, 1010))
    agent = SAC(extensions=[Imitation(expert)] * used, hidden=[64, 64], lr=1e-3, compile=True)
    unpaid = [lambda chunk: chunk.set(("next", "reward"), 0 * chunk["next", "reward"])]
    sizes = {"postproc": unpaid, "batch_size": 128, "frames_per_cycle": 8, "test_episodes": 100}
    return score(agent, "Pendulum-v1", 15_000, seed, **sizes) | returns


def periodic_reset(seed: int, used: bool) -> Scores:
    agent = SAC(extensions=[PeriodicReset(every=12_000)] * used, hidden=[64, 64], lr=1e-3, compile=True)
    sizes = {"updates_per_frame": 8, "batch_size": 128, "frames_per_cycle": 4, "test_episodes": 100}
    return score(agent, "Pendulum-v1", 5_000, seed, **sizes)


def correlated_noise(seed: int, used: bool) -> Scores:
    options = {"temperature": 0.1, "learn_temperature": False, "normalize_observations": True, "n_step": 3}
    agent = SAC(extensions=[CorrelatedNoise()] * used, hidden=[64, 64], lr=1e-3, compile=True, **options)
    return score(
        agent,
        "MountainCarContinuous-v0",
        30_000,
        seed,
        batch_size=128,
        frames_per_cycle=8,
        num_envs=2,
        test_episodes=10,
    )


def bounded_returns(seed: int, used: bool) -> Scores:
    options: dict[str, Any] = {"hidden": [32, 32], "critic_hidden": [64, 64], "lr": 1e-3, "compile": True}
    agent = XQC(normalize_rewards="bounded" if used else True, extensions=[CorrelatedNoise()], **options)
    sizes = {"batch_size": 64, "updates_per_frame": 1, "frames_per_cycle": 8, "learning_starts": 1000}
    return score(agent, "MountainCarContinuous-v0", 20_000, seed, test_episodes=10, **sizes)


def attention(seed: int, used: bool) -> Scores:
    options = {"memory": {"class": "Attention", "window": 8}, "sequence_length": 8} if used else {}
    agent = PPO(gamma=0.5, lr=2e-3, normalize_rewards=True, **options)
    sizes = {"num_envs": 16, "frames_per_cycle": 1024, "batch_size": 256, "passes": 4}
    return score(agent, "popgym-RepeatPreviousEasy-v0", 50_000, seed, **sizes)


def asynchronous(seed: int, used: bool) -> Scores:
    agent = PPO(gamma=0.98, gae_lambda=0.8, lr={"start": 1e-3}, clip={"start": 0.2})
    sizes = {"num_envs": 8, "frames_per_cycle": 256, "batch_size": 256, "passes": 20}
    slow = [functools.partial(Slow, seconds=1e-4)]
    return score(agent, "CartPole-v1", 100_000, seed, wrappers=slow, asynchronous=used, **sizes)


TASKS = [rnd, random_shift, lagrangian, imitation, periodic_reset, correlated_noise]
TASKS += [bounded_returns, attention, asynchronous]

if __name__ == "__main__":
    tasks = {task.__name__: task for task in TASKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=["with", "without"], default=["with", "without"])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for name in options.tasks:
        for side in options.sides:
            runs = [tasks[name](seed, side == "with") for seed in options.seeds]
            for key in runs[0]:
                values = [run[key] for run in runs]
                listed = ", ".join(f"{value:.4g}" for value in values)
                print(f"{name}, {side}: {key} {listed}; median {statistics.median(values):.4g}", flush=True)
