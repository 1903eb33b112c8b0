"""A sweep from start to end: check its options, make its plan, run that, and report."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_rl.checkpoint import io
from lightning_rl.cli.sweep.base import Base
from lightning_rl.cli.sweep.jobs import Runner
from lightning_rl.cli.sweep.seeds import Seeds
from lightning_rl.cli.sweep.tasks import Ending, Plan
from lightning_rl.cli.sweep.trial import runs_in
from lightning_rl.core import configs
from lightning_rl.errors import CheckpointError, ConfigError, require
from lightning_rl.tools.reporting import report


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sweep`, with their defaults filled in. `name` is that of a search's study."""

    words: list[str]
    name: str
    folder: pathlib.Path
    seeds: Sequence[int]
    space: str | pathlib.Path | Mapping[str, Any] | None
    trials: int
    storage: str | None
    population: int | None
    rounds: int


def carry_out(request: Request, runner: Runner) -> dict[Any, Any]:
    """Train all that is left of a sweep, and print its table."""
    base, folder = Base(request.words), request.folder
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(io.lock(folder / "base.json"))
        except CheckpointError as error:
            if error.__cause__:
                raise ConfigError(f"output: cannot write to {folder}.") from error
            raise ConfigError(
                f"output: another sweep is running in {folder}. Stop it, or choose a new folder."
            ) from None
        base.claim(folder)
        plan = _plan(request, base)
        runner(plan, base.shared())
        _report(ending := plan.finish(), folder / "report")
    return ending.result


def _report(ending: Ending, output: pathlib.Path) -> None:
    runs = {run: label for folder, label in ending.rows.items() for run in runs_in(folder)}
    if runs:
        try:
            table = report([*runs], output, metric=ending.metric, labels=[*filter(None, runs.values())])
            print(f"Report: {output}\n\n{table}", end="")
        except ConfigError as error:  # The runs are complete all the same.
            print(f"There is no table. {error}")


def _plan(request: Request, base: Base) -> Plan:
    folder, seeds = request.folder, request.seeds
    if request.space is None:
        return Seeds(folder, seeds)
    require("optuna", "sweep", "A population" if request.population else "A search")
    from lightning_rl.cli.sweep.population import Population
    from lightning_rl.cli.sweep.search import Search
    from lightning_rl.cli.sweep.space import read_space

    given = request.space if isinstance(request.space, Mapping) else configs.read(str(request.space))
    space = read_space(given, base.words)
    if base.schedule:
        raise ConfigError("schedule would override the values of space. Leave one of them out.")
    if any(folder.glob("trial_*" if request.population else "population.json")):
        raise ConfigError(f"output: {folder} holds a sweep of another kind. Choose a new folder.")
    if request.population:
        return Population(base, folder, seeds[0], space, request.population, request.rounds)
    url = request.storage or f"sqlite:///{(folder / 'study.db').resolve().as_posix()}"
    return Search(base, folder, seeds, space, request.trials, url, request.name)
