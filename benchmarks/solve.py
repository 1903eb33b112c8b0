"""Seconds from the shell to a solved env, on one pinned core with one thread (Linux).

Each round has its own seed. Compilation starts from an empty cache in the first.
"""

import statistics
from typing import Any

from measuring import Report, comparison, started
from runners import can_run
from workloads import SOLVED, WORKLOADS


def solve(options: Any, runner: str, workload: str, seed: int) -> Report:
    with started(options, runner, workload, seed=seed, solve=True) as turn:
        return turn()


def rows(options: Any, workload: str) -> str:
    lines, seeds = [], range(options.rounds)
    runners = [runner for runner in options.runners if can_run(runner, WORKLOADS[workload])]
    rounds = [{runner: solve(options, runner, workload, seed) for runner in runners} for seed in seeds]
    for runner in runners:
        runs = [results[runner] for results in rounds]
        seconds, frames = ("; ".join(f"{run[key]:,.0f}" for run in runs) for key in ("age", "frames"))
        median = statistics.median(run["age"] for run in runs)
        lines.append(f"| {workload} | {runner} | {seconds} | {median:.0f} | {frames} |")
    return "\n".join(lines)


def main() -> None:
    with comparison(__doc__, list(SOLVED)) as options:
        print(
            "| Workload | Library | Seconds, each seed | Median | Frames, each seed |\n|---|---|---|---|---|"
        )
        for workload in options.workloads:
            print(rows(options, workload), flush=True)


if __name__ == "__main__":
    main()
