"""Learning curves of agents from few frames. `few_frames_report.py` draws them.

Each run adds its rows to a CSV file as it ends, and a run that the file holds is not made again, so the
table can be filled over days. Options that this script does not know go to the agent, as in
`lightning-rl fit`; give them a `--label`.
"""

import argparse
import csv
import itertools
import os
import pathlib
import tempfile
from typing import Any

import lightning as L
import torch

from lightning_rl import RLCLI

RESULTS = pathlib.Path(__file__).parent / "results/few_frames.csv"
COLUMNS = ("agent", "task", "seed", "stage", "frames", "seconds", "return")
# The older agents get what they need of the presets' data settings.
_SHARED = (
    "--model.compile=true --data.action_repeat=2 --data.total_frames=50000 --data.frames_per_cycle=4 "
    "--data.cycles_per_step=16 --data.learning_starts=2500 --data.frames_per_epoch=5000 "
    "--data.val_episodes=3 --data.test_episodes=10"
)
AGENTS = {
    "xqc": "--preset=xqc-dmc",
    "tdmpc2": "--preset=tdmpc2-dmc",
    "dreamerv3": "--preset=dreamerv3-dmc",
    "sac": f"--model=SAC {_SHARED}",
    "crossq": f"--preset=crossq-pendulum {_SHARED}",
    "dqn": f"--model=DQN --model.n_step=3 --data.updates_per_frame=0.5 {_SHARED}",
    "xqc-long": "--preset=xqc-dmc-long",
    "dreamerv3-long": "--preset=dreamerv3-dmc-long",
}
SUITE = ("cartpole-swingup", "cheetah-run", "walker-walk")
TASKS = {name: f"--data.env=dm_control/{name}-v0" for name in SUITE}
# Its rewards are sparse, and no preset was tuned on it.
TASKS["cup-catch"] = "--data.env=dm_control/ball_in_cup-catch-v0"
TASKS["HalfCheetah"] = "--data.env=HalfCheetah-v5 --data.action_repeat=1 --data.total_frames=100000"
# It needs the package minatar. As bytes, its booleans count as a picture.
TASKS["Breakout"] = (
    "--data.env=minatar.gym.BaseEnv --data.env_kwargs.game=breakout "
    "--data.env_kwargs.use_minimal_action_set=true "
    '--data.wrappers=[{"class":"DtypeObservation","dtype":"uint8"}] '
    "--data.action_repeat=1 --data.val_episodes=20 --data.test_episodes=100"
)
#: The tasks of each agent, unless `--tasks` names them.
USUAL = dict.fromkeys(("xqc", "sac", "crossq"), (*SUITE, "HalfCheetah"))
USUAL |= {"tdmpc2": SUITE, "dreamerv3": (*SUITE, "Breakout"), "dqn": ("Breakout",)}
USUAL |= {"xqc-long": ("HalfCheetah",), "dreamerv3-long": ("walker-walk",)}


def cpu_seconds() -> float:
    """Of this process and the compilers that it ran. On a core of its own, that is the wall time."""
    return sum(os.times()[:4])


class Curve(L.Callback):
    """The return of each validation and of the test, with the frames and seconds until then."""

    def __init__(self) -> None:
        self.start = cpu_seconds()
        self.points: list[tuple[str, int, int, float]] = []

    def note(self, stage: str, trainer: L.Trainer, agent: Any) -> None:
        score = round(float(trainer.callback_metrics[f"{stage}/return"]), 1)
        self.points.append((stage, agent.frames, round(cpu_seconds() - self.start), score))
        print(*self.points[-1], flush=True)

    def on_validation_end(self, trainer: L.Trainer, agent: Any) -> None:
        self.note("val", trainer, agent)

    def on_test_end(self, trainer: L.Trainer, agent: Any) -> None:
        self.note("test", trainer, agent)


def train(words: list[str]) -> Curve:
    """The test is of the last weights, as in the papers, and not of the best."""
    curve = Curve()
    with tempfile.TemporaryDirectory() as folder:
        ours = [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
        cli = RLCLI(args=[*ours, *words], run=False, trainer_defaults={"callbacks": [curve]})
        cli.trainer.fit(cli.model, cli.datamodule)
        cli.trainer.test(cli.model, cli.datamodule, verbose=False)
    return curve


def read(path: pathlib.Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines(), COLUMNS))[1:] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--label", help="follows the agent's name in the results")
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS)
    options, extra = parser.parse_known_args()
    if extra and not options.label:
        parser.error(f"{extra[0]} changes the agent, so its results need a --label.")
    torch.set_num_threads(1)
    pairs = [(agent, task) for agent in options.agents for task in options.tasks or USUAL[agent]]
    for seed, (agent, task) in itertools.product(options.seeds, pairs):
        key = (f"{agent} {options.label}" if options.label else agent, task, str(seed))
        if any(key == (row["agent"], row["task"], row["seed"]) for row in read(options.results)):
            continue
        print(*key, flush=True)
        curve = train([*AGENTS[agent].split(), *TASKS[task].split(), f"--data.seed={seed}", *extra])
        with options.results.open("a", encoding="utf-8") as file:
            header = [] if file.tell() else [COLUMNS]
            csv.writer(file, lineterminator="\n").writerows(header + [key + point for point in curve.points])


if __name__ == "__main__":
    main()
