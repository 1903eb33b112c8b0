"""SAC on HalfCheetah for 50,000 frames, here and in Stable-Baselines3, with the defaults that both share.

Each figure is the mean of 20 episodes with the final weights. SB3 takes a quarter of an hour for a seed.
"""

import argparse
import statistics

import gymnasium as gym
import torch

ENV, FRAMES, WARM_UP, EPISODES = "HalfCheetah-v5", 50_000, 10_000, 20


def ours(seed: int) -> float:
    import lightning as L

    from lightning_rl import SAC, RLDataModule

    episodes = {"val_episodes": 0, "test_episodes": EPISODES}
    data = RLDataModule(ENV, total_frames=FRAMES, learning_starts=WARM_UP, seed=seed, **episodes)
    off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    agent, trainer = SAC(compile=True), L.Trainer(**dict.fromkeys(off, False))
    trainer.fit(agent, data)
    return trainer.test(agent, data, verbose=False)[0]["test/return"]


def sb3(seed: int) -> float:
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    model = SAC("MlpPolicy", ENV, learning_starts=WARM_UP, seed=seed)
    return evaluate_policy(model.learn(FRAMES), gym.make(ENV), EPISODES, warn=False)[0]


def main() -> None:
    libraries = {"ours": ours, "sb3": sb3}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=list(libraries))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.libraries:
        returns = [libraries[name](seed) for seed in options.seeds]
        each = "; ".join(f"{value:,.0f}" for value in returns)
        print(f"| {name} | {each} | {statistics.median(returns):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
