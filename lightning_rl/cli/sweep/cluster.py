"""Running a plan on a Ray cluster, through Ray Tune. Only this file needs the ray extra.

Tune places the tasks and reuses their processes. The plan still decides them, and a trial's folder still
holds its state, so a sweep can go on with or without a cluster.
"""

import contextlib
import functools
import gc
import logging
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import ray
from ray import tune
from ray.tune.search import Searcher

from lightning_rl.cli.sweep.jobs import Runner
from lightning_rl.cli.sweep.tasks import Plan, Shared, Task, attempt
from lightning_rl.errors import ConfigError, RunError

#: Tune would take Ctrl-C for a request to return, keep logs of its own, and send the user to look at those.
_SWITCHES = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}


@contextlib.contextmanager
def on_cluster(address: str, jobs: int | None, folder: pathlib.Path) -> Iterator[Runner]:
    """A runner on the cluster at `address`. Its tasks end with the connection to that."""
    with contextlib.ExitStack() as undo:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError) as error:
                raise ConfigError(
                    f"ray: cannot join a cluster at {address}: {str(error).splitlines()[0]}"
                ) from error
            undo.callback(ray.shutdown)
        yield functools.partial(_run, jobs, folder)


def share(nodes: list[dict[str, float]], jobs: int | None, takes_gpu: bool) -> tuple[int, dict[str, float]]:
    """The number of jobs, and the largest equal share of resources with which they all fit on the nodes."""
    has_gpus = takes_gpu and any(node.get("GPU") for node in nodes)
    nodes = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not has_gpus)]
    if not nodes:
        raise ConfigError("ray: the cluster has no node with CPUs.")
    jobs = jobs or int(sum(node["GPU" if has_gpus else "CPU"] for node in nodes))
    resources = {}
    if has_gpus:  # Rounded down, since Ray counts in ten-thousandths.
        resources["GPU"] = 10_000 // -(-jobs // int(sum(node["GPU"] for node in nodes))) / 10_000

    def room(cpus: int) -> float:
        return sum(min(n[kind] // need for kind, need in (resources | {"CPU": cpus}).items()) for n in nodes)

    most = int(max(node["CPU"] for node in nodes))
    cpus = next((cpus for cpus in range(most, 0, -1) if room(cpus) >= jobs), None)
    if cpus is None:
        raise ConfigError(f"jobs is {jobs}, but the cluster has CPUs for {room(1):.0f}.")
    return jobs, resources | {"CPU": cpus}


def _run(jobs: int | None, folder: pathlib.Path, plan: Plan, shared: Shared) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    jobs, resources = share(nodes, jobs, shared.takes_any_gpu)
    searcher = _FromPlan(plan, jobs)
    # Parameters stay in memory, where a config would be written to disk with any credentials in it.
    trainable = tune.with_parameters(_Job, words=shared.words, current=os.getcwd(), folder=folder)
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # It would miss those logs.
    # With a searcher, Tune would start one process after another.
    switches = _SWITCHES | {"TUNE_MAX_PENDING_TRIALS_PG": str(jobs)}
    with contextlib.ExitStack() as undo:
        for variable in switches.keys() - os.environ.keys():
            os.environ[variable] = switches[variable]
            undo.callback(os.environ.pop, variable)
        own = undo.enter_context(
            tempfile.TemporaryDirectory(prefix=".ray-", dir=folder.resolve(), ignore_cleanup_errors=True)
        )
        tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(search_alg=searcher, num_samples=-1, reuse_actors=True),
            run_config=tune.RunConfig(
                storage_path=own, verbose=0, checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False)
            ),
        ).fit()
    if searcher.error:
        raise searcher.error


class _FromPlan(Searcher):
    """Gives Tune the tasks of a plan, and the plan their outcomes.

    Attributes:
        error: What the plan has raised. Tune would take that for the failure of one trial.
    """

    def __init__(self, plan: Plan, jobs: int) -> None:
        super().__init__()
        self._plan, self._jobs = plan, jobs
        self._running: dict[str, Task] = {}
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        task = None if self.error or len(self._running) == self._jobs else self._plan.ask()
        if task is None:
            return None if self._running else Searcher.FINISHED
        self._running[trial_id] = task
        return {"task": task}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        task = self._running.pop(trial_id)
        try:
            self._plan.tell(
                task, RunError("Its process or its node was lost.") if error else result["outcome"]
            )
        except Exception as raised:
            self.error = self.error or raised

    def save(self, checkpoint_path: str) -> None:
        """The plan keeps its own state."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Job(tune.Trainable):
    """Runs one task after another, as if from the folder in which the sweep was started."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self._words, self._current, self._folder = shared["words"], shared["current"], shared["folder"]

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        gc.collect()  # A finished run's replay is in a cycle of references.
        return True

    def step(self) -> dict[str, Any]:
        noted = pathlib.Path(self._current, self._folder, "base.json")
        if not (noted.exists() and os.path.isdir(self._current)):
            lacking = f"ray: every node needs {self._current} and the output, on a shared file system."
            return {"outcome": ConfigError(lacking), "done": True}
        os.chdir(self._current)
        if self._current not in sys.path:
            sys.path.append(self._current)
        return {"outcome": attempt(self.config["task"], self._words), "done": True}
