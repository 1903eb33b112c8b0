"""Runs one workload in one library, in a process of its own that reports through a pipe (Linux)."""

import argparse
import collections
import contextlib
import dataclasses
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import psutil
from runners import APART, FURTHER, RUNNERS
from workloads import SOLVED, WORKLOADS, Workload

#: A turn lasts this many seconds and to the end of a cycle: too short for the machine's speed to drift.
TURN = 0.25
Report = dict[str, float]


class Done(Exception):
    """Ends a run."""


def report(pipe: Connection, **figures: float) -> None:
    """Send figures, with this process's age in seconds and peak memory, and wait for the next turn."""
    age = time.time() - psutil.Process().create_time()
    pipe.send(figures | {"age": age, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024})
    if not pipe.recv():
        raise Done


class Stopwatch:
    """Reports once the workload has settled, and then the frames and seconds of each turn."""

    def __init__(self, pipe: Connection, settle: int) -> None:
        self.pipe, self.settle = pipe, settle
        self.start, self.frames = 0.0, 0

    def __call__(self, frames: int) -> None:
        if frames >= self.settle and (span := time.perf_counter() - self.start) >= TURN:
            report(self.pipe, frames=frames - self.frames, seconds=span)
            self.start, self.frames = time.perf_counter(), frames


def reporting_when_solved(pipe: Connection, workload: Workload, goal: float) -> Workload:
    """The workload on an env that reports once ten episodes in a row average `goal`."""
    returns: collections.deque[float] = collections.deque(maxlen=10)
    counts = collections.Counter[str]()

    class Watched(gym.Wrapper):
        total = 0.0

        def step(self, action: Any) -> Any:
            _, reward, terminated, truncated, _ = result = super().step(action)
            self.total += float(reward)
            counts["frames"] += 1
            if terminated or truncated:
                returns.append(self.total)
                self.total = 0.0
                if len(returns) == returns.maxlen and statistics.mean(returns) >= goal:
                    report(pipe, **counts)
            return result

    bare = {"order_enforce": False, "disable_env_checker": True}
    gym.register("Watched-v0", lambda **_: Watched(gym.make(workload.env)), **bare)
    return dataclasses.replace(workload, env="Watched-v0")


@contextlib.contextmanager
def comparison(description: str | None, workloads: list[str], **numbers: float) -> Iterator[Any]:
    """Parse the options of every comparison and any further `numbers`, and move to the chosen core."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--runners", nargs="+", choices=RUNNERS | FURTHER, default=list(RUNNERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--core", type=int, default=max(os.sched_getaffinity(0)))
    parser.add_argument("--cache", help="the compilers' cache folder; a new, empty one if unset")
    for peer in APART:
        parser.add_argument(f"--{peer}", default=sys.executable, help=f"the Python of a venv that has {peer}")
    parser.add_argument("--other", help="another checkout of this project, for the runners named so")
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=float, default=default)
    options = parser.parse_args()
    if not options.other and any(runner.endswith("other") for runner in options.runners):
        parser.error("--other must give the other checkout.")
    os.sched_setaffinity(0, [options.core])
    with tempfile.TemporaryDirectory() as empty:
        options.cache = options.cache or empty
        yield options


@contextlib.contextmanager
def started(options: Any, runner: str, workload: str, **job: Any) -> Iterator[Callable[[], Report]]:
    """Start `main` with one thread. Yields a function that gives it a turn and returns its report."""
    cache = os.path.join(options.cache, workload, runner)
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    variables |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"), cache)
    variables |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables |= {"PYTHONPATH": options.other} if runner.endswith("other") else {}
    pipe, theirs = multiprocessing.Pipe()
    job |= {"runner": runner, "workload": workload, "device": options.device, "handle": theirs.fileno()}
    command = [getattr(options, runner) if runner in APART else sys.executable, __file__, json.dumps(job)]
    with tempfile.TemporaryFile("w+") as log, pipe:
        with theirs:
            process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )

        def turn() -> Report:
            try:
                pipe.send(True)
                return pipe.recv()
            except (EOFError, ConnectionError):
                log.seek(0)
                raise SystemExit(f"{runner} failed on {workload}:\n{log.read()[-3000:]}") from None

        yield turn
        pipe.send(False)
        process.wait()


def main(runner: str, workload: str, device: str, handle: int, seed: int = 0, solve: bool = False) -> None:
    pipe, chosen = Connection(handle), dataclasses.replace(WORKLOADS[workload], seed=seed)
    run = (RUNNERS | FURTHER)[runner]
    pipe.recv()
    with contextlib.suppress(Done):
        if solve:
            run(reporting_when_solved(pipe, chosen, SOLVED[workload]), lambda _: None, device)
        else:
            run(chosen, Stopwatch(pipe, chosen.settle), device)
        raise SystemExit("The budget of frames ran out.")


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
