"""DQN on Pong beside Stable-Baselines3: speed in warm-up and in learning, and peak memory (Linux).

Both use Gymnasium's preprocessing, the Nature CNN, minibatches of 32 and an update every 4 frames. They run
at once on one core, so that a busy machine slows both alike, and each is timed by its own CPU time.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import gymnasium as gym

Make = Callable[[], gym.Env]


def ours(make: Make, frames: int, warm_up: int) -> None:
    import lightning as L

    from lightning_rl import DQN, ClipReward, RLDataModule

    options = {"buffer_size": frames, "learning_starts": warm_up, "val_episodes": 0, "seed": 0}
    data = RLDataModule(make, total_frames=frames, compact_images=True, postproc=[ClipReward], **options)
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False
    )
    trainer = L.Trainer(accelerator="cpu", **quiet)
    trainer.fit(DQN(hidden=[], lr=1e-4, double=False, epsilon=0.05), data)


def sb3(make: Make, frames: int, warm_up: int) -> None:
    from stable_baselines3 import DQN

    options = {"buffer_size": frames, "learning_starts": warm_up, "exploration_fraction": 1e-9}
    DQN("CnnPolicy", make(), seed=0, device="cpu", **options).learn(frames)


def row(train: Callable[[Make, int, int], None], frames: int, warm_up: int) -> str:
    import ale_py

    times: list[float] = []

    class Timed(gym.Wrapper):
        def step(self, action: Any) -> Any:
            times.append(time.process_time())
            return super().step(action)

    def make() -> gym.Env:
        env = gym.make("ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
        return Timed(gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4))

    gym.register_envs(ale_py)
    train(make, frames, warm_up)
    warming, learning = (
        (len(part) - 1) / (part[-1] - part[0]) for part in (times[:warm_up], times[warm_up:])
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"| {train.__name__} | {warming:,.0f} | {learning:.1f} | {peak:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=100_000)
    parser.add_argument("--warm_up", type=int, default=96_000)
    options = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        rows = [pool.submit(row, train, options.frames, options.warm_up) for train in (ours, sb3)]
    print("| Library | Frames/s in warm-up | Frames/s in learning | Peak MB |\n|---|---|---|---|")
    print(*(each.result() for each in rows), sep="\n")


if __name__ == "__main__":
    main()
