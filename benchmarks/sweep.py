"""Seeds of ppo-cartpole as whole commands: `sweep` in turn, `sweep --jobs`, and Stable-Baselines3.

SB3 has the same settings and budget, and a process for each seed with one thread, `--jobs` of them at a time.
Like ours, each of its runs plays 20 validations, saves at each of them, and tests its best policy.

    python benchmarks/sweep.py
"""

import argparse
import concurrent.futures
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from lightning_rl.cli.presets import path_of
from lightning_rl.core import configs

PRESET = "ppo-cartpole"
VALIDATIONS, VAL_EPISODES, TEST_EPISODES = 20, 10, 100


def sb3_run(seed: int, frames: int, folder: str) -> None:
    """One seed, which prints its test return."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    preset = configs.read(path_of(PRESET))
    model, data = preset["model"]["init_args"], preset["data"]
    count = data["num_envs"]
    envs, played = (
        make_vec_env(data["env"], n, seed + n, env_kwargs={"render_mode": None}) for n in (count, 10)
    )
    agent = PPO(
        "MlpPolicy",
        envs,
        learning_rate=lambda left: left * model["lr"]["start"],
        clip_range=lambda left: left * model["clip"]["start"],
        n_steps=data["frames_per_cycle"] // count,
        batch_size=data["batch_size"],
        n_epochs=data["passes"],
        gamma=model["gamma"],
        gae_lambda=model["gae_lambda"],
        seed=seed,
        device="cpu",
    )
    every = max(frames // VALIDATIONS // count, 1)
    validation = EvalCallback(
        played, n_eval_episodes=VAL_EPISODES, eval_freq=every, best_model_save_path=folder, verbose=0
    )
    agent.learn(frames, [validation, CheckpointCallback(every, folder)])
    print(evaluate_policy(PPO.load(f"{folder}/best_model", device="cpu"), played, TEST_EPISODES)[0])


def output_of(words: list[Any], folder: str, **variables: str) -> str:
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return done.stdout


def ours(options: Any, folder: str, jobs: int | None, checkout: str | None = None) -> list[float]:
    """The test returns. It gives no flag but `jobs` that an older checkout would lack."""
    config = configs.read(path_of(PRESET)) | {"trainer": {"accelerator": "cpu"}}
    config["data"] |= {
        "total_frames": options.frames,
        "val_episodes": VAL_EPISODES,
        "test_episodes": TEST_EPISODES,
    }
    pathlib.Path(folder, "c.yaml").write_text(configs.dump(config))
    words = ["-m", "lightning_rl", "sweep", "--config=c.yaml", "--seeds", *range(options.seeds)]
    variables = {"PYTHONPATH": os.path.abspath(checkout)} if checkout else {}
    output_of([*words, *([f"--jobs={jobs}"] if jobs else [])], folder, **variables)
    return [json.loads(path.read_text())["test/return"] for path in pathlib.Path(folder).rglob("result.json")]


def sb3(options: Any, folder: str) -> list[float]:
    def one(seed: int) -> float:
        words = [os.path.abspath(__file__), f"--sb3_seed={seed}", f"--frames={options.frames}"]
        return float(output_of(words, folder, OMP_NUM_THREADS="1").split()[-1])

    with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
        return list(pool.map(one, range(options.seeds)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"seeds": 8, "jobs": 2, "frames": 100_000, "rounds": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--other", help="another checkout of this project, to run the sweep in turn with")
    parser.add_argument("--sb3_seed", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.sb3_seed is not None:
        return sb3_run(options.sb3_seed, options.frames, f"seed_{options.sb3_seed}")
    runners = {
        f"sweep --jobs {options.jobs}": lambda folder: ours(options, folder, options.jobs),
        "sweep": lambda folder: ours(options, folder, None, options.other),
        f"SB3, {options.jobs} at a time": lambda folder: sb3(options, folder),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    returns = {}
    for _ in range(options.rounds):
        for name, runner in runners.items():
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                returns[name] = runner(folder)
                seconds[name].append(time.perf_counter() - start)
            print(f"{name}: {seconds[name][-1]:.1f} s", file=sys.stderr)
    first = statistics.median(next(iter(seconds.values())))
    print("| Command | Seconds | x the first row | Median test return |\n|---|---|---|---|")
    for name, spans in seconds.items():
        span = statistics.median(spans)
        print(f"| {name} | {span:.1f} | {span / first:.2f} | {statistics.median(returns[name]):.1f} |")


if __name__ == "__main__":
    main()
