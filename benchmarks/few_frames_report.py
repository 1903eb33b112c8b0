"""The table and the plots of what `few_frames.py` has measured."""

import argparse
import collections
import pathlib

import matplotlib.pyplot as plt
import numpy as np
from few_frames import AGENTS, RESULTS, TASKS, read

#: Mean returns at 100,000 simulator steps, from the result files of the authors' repositories.
#: DreamerV3's on cup-catch is from that of TD-MPC2.
PUBLISHED = {
    "xqc": {"cartpole-swingup": 869, "cheetah-run": 722, "walker-walk": 955, "HalfCheetah": 8597},
    "tdmpc2": {"cartpole-swingup": 839, "cheetah-run": 519, "walker-walk": 962, "cup-catch": 981},
    "dreamerv3": {"cartpole-swingup": 528, "cheetah-run": 283, "walker-walk": 475, "cup-catch": 871},
    "sac": {"cartpole-swingup": 835, "cheetah-run": 310, "walker-walk": 708, "HalfCheetah": 6156},
}
#: By agent, task and stage: each seed's points, as frames, seconds and return.
Runs = dict[tuple[str, str, str], dict[str, list[tuple[float, ...]]]]


def runs_in(path: pathlib.Path) -> Runs:
    runs: Runs = collections.defaultdict(lambda: collections.defaultdict(list))
    for row in sorted(read(path), key=lambda row: int(row["seed"])):
        point = tuple(float(row[name]) for name in ("frames", "seconds", "return"))
        runs[row["agent"], row["task"], row["stage"]][row["seed"]].append(point)
    return runs


def table(runs: Runs) -> str:
    lines = [f"| Agent | {' | '.join(TASKS)} | Minutes a run |", "|---" * (len(TASKS) + 2) + "|"]
    for agent in [*AGENTS, *sorted({agent for agent, _, _ in runs} - AGENTS.keys())]:
        cells, minutes = [], []
        for task in TASKS:
            tests = [points[0] for points in runs[agent, task, "test"].values()]
            published = PUBLISHED.get(agent, {}).get(task)
            each = ", ".join(f"{score:.{int(task == 'Breakout')}f}" for _, _, score in tests)
            cells.append(f"{each} ({published})".strip() if published else each)
            minutes += [seconds / 60 for _, seconds, _ in tests]
        if minutes:
            span = " to ".join(map(str, sorted({round(min(minutes)), round(max(minutes))})))
            lines.append(f"| {agent} | {' | '.join(cells)} | {span} |")
    return "\n".join(lines)


def plot(runs: Runs, path: pathlib.Path) -> None:
    tasks = [task for task in TASKS if any(runs[agent, task, "val"] for agent in AGENTS)]
    figure, axes = plt.subplots(
        2, len(tasks), figsize=(15, 6), sharey="col", squeeze=False, layout="constrained"
    )
    for task, (by_frames, by_time) in zip(tasks, axes.T, strict=True):
        by_frames.set(title=task, xlabel="Decisions, thousands")
        by_time.set(xlabel="Minutes of one core")
        for index, agent in enumerate(AGENTS):
            if not (seeds := list(runs[agent, task, "val"].values())):
                continue
            frames, seconds, scores = np.array(seeds).T
            for axis, x in ((by_frames, frames[:, 0] / 1000), (by_time, np.median(seconds, 1) / 60)):
                axis.plot(x, np.median(scores, 1), color=f"C{index}")
                axis.fill_between(x, scores.min(1), scores.max(1), color=f"C{index}", alpha=0.15, lw=0)
            if published := PUBLISHED.get(agent, {}).get(task):
                by_frames.plot(1.05 * frames[-1, 0] / 1000, published, "<", color=f"C{index}")
    for axis in axes[:, 0]:
        axis.set_ylabel("Validation return")
    lines = [plt.Line2D([], [], color=f"C{index}", label=agent) for index, agent in enumerate(AGENTS)]
    mark = plt.Line2D([], [], color="gray", marker="<", ls="", label="published, at full size")
    figure.legend(handles=[*lines, mark], loc="outside lower center", ncols=len(AGENTS) + 1, frameon=False)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS)
    parser.add_argument("--plot", type=pathlib.Path, default=RESULTS.parents[2] / "docs/few-frames.png")
    options = parser.parse_args()
    print(table(runs := runs_in(options.results)))
    plot(runs, options.plot)


if __name__ == "__main__":
    main()
