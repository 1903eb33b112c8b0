"""Frames a second beside other libraries, on one pinned core with one thread (Linux).

In each round the libraries start one after the other, and then take short turns until each has run for
`--seconds`, so that a busy machine slows all alike. Ratios are to the first runner. Compilation starts
from an empty cache in the first round, and reuses it in later ones.
"""

import contextlib
import statistics
import timeit
from typing import Any

import threadpoolctl
import torch
from measuring import Report, comparison, started
from runners import can_run
from workloads import WORKLOADS

HEADER = """\
| Workload | Library | Frames/s | Ratio (range) | Start-up, s: cold, cached | Peak MB | Of limit |
|---|---|---|---|---|---|---|"""


def product_limit() -> float:
    """This core's floating-point operations a second in a large matrix product, by torch or NumPy."""
    torch.set_num_threads(1)
    square = torch.randn(512, 512)
    timers = [timeit.Timer(lambda x=x: x @ x) for x in (square, square.numpy())]
    with threadpoolctl.threadpool_limits(1):
        return 2 * 512**3 / min(min(timer.repeat(100, number=1)) for timer in timers)


def one_round(options: Any, workload: str) -> dict[str, Report]:
    turns, totals = {}, {}
    with contextlib.ExitStack() as running:
        for runner in (runner for runner in options.runners if can_run(runner, WORKLOADS[workload])):
            turns[runner] = running.enter_context(started(options, runner, workload))
            totals[runner] = {"startup": turns[runner]()["age"], "frames": 0.0, "seconds": 0.0}
        while True:
            behind = min(totals, key=lambda runner: totals[runner]["seconds"])
            if (total := totals[behind])["seconds"] >= options.seconds:
                return totals
            turn = turns[behind]()
            total |= {key: total[key] + turn[key] for key in ("frames", "seconds")}
            total |= {"fps": total["frames"] / total["seconds"], "peak_mb": turn["peak_mb"]}


def rows(options: Any, workload: str, limit: float | None) -> str:
    lines, rounds = [], [one_round(options, workload) for _ in range(options.rounds)]
    first = next(iter(rounds[0]))
    for runner in rounds[0]:
        runs = [totals[runner] for totals in rounds]
        ratios = [totals[runner]["fps"] / totals[first]["fps"] for totals in rounds]
        fps = statistics.median(run["fps"] for run in runs)
        cells = (
            f"{fps:,.0f}",
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{runs[0]['startup']:.0f}, {runs[-1]['startup']:.0f}",
            f"{runs[-1]['peak_mb']:.0f}",
            f"{fps * WORKLOADS[workload].flops_per_frame / limit:.0%}" if limit else "",
        )
        lines.append(f"| {workload} | {runner} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    with comparison(__doc__, list(WORKLOADS), seconds=6) as options:
        limit = product_limit() if options.device == "cpu" else None
        print(f"The core's limit: {limit / 1e9:.0f} GFLOP/s\n" if limit else "")
        print(HEADER)
        for workload in options.workloads:
            print(rows(options, workload, limit), flush=True)


if __name__ == "__main__":
    main()
