"""SAC on HalfCheetah for 50,000 frames, here and in Stable-Baselines3, with equal settings.

Each figure is the mean of 20 episodes with the final weights. At the default sizes, SB3 takes a quarter of
an hour for a seed.
"""

import argparse
import dataclasses
import statistics

import torch

ENV, FRAMES, EPISODES = "HalfCheetah-v5", 50_000, 20


@dataclasses.dataclass(frozen=True)
class Sizes:
    """After `warm_up` frames, `updates` minibatches of `batch` rows follow every `cycle` frames."""

    hidden: int
    batch: int
    cycle: int
    updates: int
    lr: float
    warm_up: int


SIZES = {
    "default": Sizes(hidden=256, batch=256, cycle=1, updates=1, lr=3e-4, warm_up=10_000),
    "small": Sizes(hidden=128, batch=128, cycle=8, updates=4, lr=1e-3, warm_up=2000),
}


def ours(sizes: Sizes, seed: int) -> float:
    import lightning as L

    from lightning_rl import SAC, RLDataModule

    data = RLDataModule(
        ENV,
        total_frames=FRAMES,
        frames_per_cycle=sizes.cycle,
        updates_per_frame=sizes.updates / sizes.cycle,
        batch_size=sizes.batch,
        learning_starts=sizes.warm_up,
        val_episodes=0,
        test_episodes=EPISODES,
        seed=seed,
    )
    agent = SAC(hidden=[sizes.hidden] * 2, lr=sizes.lr, compile=True)
    off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    trainer = L.Trainer(**dict.fromkeys(off, False))
    trainer.fit(agent, data)
    return trainer.test(agent, data, verbose=False)[0]["test/return"]


def sb3(sizes: Sizes, seed: int) -> float:
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model = SAC(
        "MlpPolicy",
        ENV,
        learning_rate=sizes.lr,
        learning_starts=sizes.warm_up,
        batch_size=sizes.batch,
        train_freq=sizes.cycle,
        gradient_steps=sizes.updates,
        policy_kwargs={"net_arch": [sizes.hidden] * 2},
        seed=seed,
    )
    unseen = make_vec_env(ENV, seed=FRAMES + seed, env_kwargs={"render_mode": None})
    return evaluate_policy(model.learn(FRAMES), unseen, EPISODES)[0]


def main() -> None:
    libraries = {"ours": ours, "sb3": sb3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", choices=SIZES, default="default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=list(libraries))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.libraries:
        returns = [libraries[name](SIZES[options.sizes], seed) for seed in options.seeds]
        each = "; ".join(f"{value:,.0f}" for value in returns)
        print(f"| {name} | {each} | {statistics.median(returns):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
