"""`sweep`, as a function and as a command. Torch is imported only once the jobs have been started."""

import argparse
import contextlib
import inspect
import os
import pathlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import docstring_parser

from lightning_rl.cli.parser import Parser
from lightning_rl.cli.sweep.jobs import Runner, in_turn, side_by_side
from lightning_rl.core import configs
from lightning_rl.errors import ConfigError, check_int, local_path, require, suggestion

_COUNTS = ("seeds", "trials", "population", "rounds", "jobs")


def sweep(
    config: str | None = None,
    output: str | pathlib.Path = "sweep",
    *,
    flags: Sequence[str] = (),
    seeds: Sequence[int] = (),
    space: str | pathlib.Path | Mapping[str, Any] | None = None,
    trials: int | None = None,
    storage: str | None = None,
    population: int | None = None,
    rounds: int | None = None,
    jobs: int | None = None,
    ray: str | None = None,
) -> dict[Any, Any]:
    """Train several seeds, a search or a population, and print a table. Run it again to go on.

    Without `space`, returns each seed's test return or loss: None if it failed, and NaN without a test.
    With it, writes best.yaml and returns the best options.

    Args:
        config: A config file for `fit`.
        output: The folder for the runs.
        flags: Any further words for `fit`, such as `["--preset", "ppo-cartpole"]`.
        seeds: The seeds to train: by default 0, 1 and 2, or with a space only 0.
        space: A YAML file, or a mapping, from options such as `model.lr` to a list of choices or
            to `{low, high, log, step}`. A trial's score is its best validation within any limits.
        trials: How many trials the search is to have in all: by default 20. None is trained twice.
        storage: A database URL that several searches can share; by default SQLite in `output`.
        population: Instead of a search, train this many members, of which the worst go on from the best.
        rounds: Into how many parts a population's run is divided: by default 10.
        jobs: How many runs train at once: by default one, or on Ray one for each GPU or else each CPU.
        ray: The address of a running Ray cluster to train on, or `auto`.
    """
    searches = space is not None and population is None, "a search. Give a space and no population"
    applies = {
        "trials": (trials, *searches),
        "storage": (storage, *searches),
        "population": (population, space is not None, "the options of a space. Give a space too"),
        "rounds": (rounds, population is not None, "a population. Give a population too"),
    }
    for name, (value, holds, what) in applies.items():
        if value is not None and not holds:
            raise ConfigError(f"{name} applies to {what}.")
    usual = [0, 1, 2] if space is None else [0]
    seeds = [*dict.fromkeys(check_int("seeds", seed, 0) for seed in seeds)] or usual
    trials = check_int("trials", 20 if trials is None else trials)
    rounds = check_int("rounds", 10 if rounds is None else rounds, 2)
    jobs = None if jobs is None else check_int("jobs", jobs)
    population = None if population is None else check_int("population", population, 2)
    if population and len(seeds) > 1:
        raise ConfigError("seeds: a population has one seed, so that its members are validated alike.")
    if isinstance(flags, str):
        raise ConfigError("flags is a list of words, and not one text.")
    words, folder = [*([f"--config={config}"] if config else []), *flags], local_path("output", output)
    most = population or len(seeds) * (1 if space is None else trials)
    # In this order, since Ray sets a handler of its own.
    with _runner(jobs, ray, most, folder) as runner, _ending_on_sigterm():
        from lightning_rl.cli.sweep.running import Request, carry_out

        request = Request(words, _name_of(words), folder, seeds, space, trials, storage, population, rounds)
        return carry_out(request, runner)


def _runner(
    jobs: int | None, ray: str | None, most: int, folder: pathlib.Path
) -> contextlib.AbstractContextManager[Runner]:
    if ray is None:
        return side_by_side(jobs, most) if jobs and jobs > 1 else contextlib.nullcontext(in_turn)
    # Ray would start a cluster of its own, and that asks cloud metadata services where it runs.
    if (os.environ.get("RAY_ADDRESS") if ray == "auto" else ray) == "local":
        raise ConfigError(
            "ray, or RAY_ADDRESS with auto, must name a running cluster. On one machine, give jobs."
        )
    require("ray.tune", "ray", "A sweep on Ray")
    from lightning_rl.cli.sweep.cluster import on_cluster

    return on_cluster(ray, jobs, folder)


def _name_of(words: list[str]) -> str:
    """That of the last config file or preset."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", "--preset", action="append", default=["sweep"])
    files = [text for text in parser.parse_known_args(words)[0].config if not text.startswith("{")]
    return pathlib.Path(files[-1]).stem


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """Let SIGTERM raise, as Ctrl-C does, so that the jobs are stopped in good order."""
    with contextlib.ExitStack() as undo:

        def stop(number: int, _: object) -> None:
            undo.callback(sys.exit, 128 + number)  # Ray would turn the code into 0 on the way.
            sys.exit(128 + number)

        if threading.current_thread() is threading.main_thread():
            # A script's background job starts with SIGINT ignored, but the trials would still stop at it.
            for number, handler in ((signal.SIGTERM, stop), (signal.SIGINT, signal.default_int_handler)):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def run(command: str, words: list[str]) -> None:
    """Call `sweep` with its own options, and leave the others to `fit`."""
    doc = docstring_parser.parse(inspect.getdoc(sweep) or "")
    epilog = "Every other option is one of fit's, such as --config, --preset or --model.lr."
    parser = Parser(f"lightning-rl {command}", None, doc.short_description, epilog, allow_abbrev=False)
    own = {f"--{each.arg_name}": each for each in doc.params if each.arg_name not in ("config", "flags")}
    for flag, each in own.items():
        kind = configs.parse_option if each.arg_name in _COUNTS else str
        many = "+" if flag == "--seeds" else None
        parser.add_argument(flag, type=kind, nargs=many, default=argparse.SUPPRESS, help=each.description)
    parsed, flags = parser.parse_known_args(words)
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        if flag.endswith(".help") or flag == "--print_config":
            from lightning_rl.cli import training

            return training.run("fit", flags)
        if flag not in ("--preset", "--import") and (hint := suggestion(flag, own)):
            raise ConfigError(f"unrecognized arguments: {flag}.{hint}")
    try:
        result = sweep(flags=flags, **vars(parsed))
    except (KeyboardInterrupt, SystemExit) as stop:
        print("The sweep has stopped. Run the same command to go on.", file=sys.stderr)
        raise SystemExit(getattr(stop, "code", 128 + signal.SIGINT)) from None
    if "space" not in parsed and None in result.values():
        raise SystemExit(1)
