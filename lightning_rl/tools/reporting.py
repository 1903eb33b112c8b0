"""Learning curves and a table over seeds."""

import io
import math
import pathlib
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_rl.checkpoint.io import write_files
from lightning_rl.errors import ConfigError, require
from lightning_rl.tools.runs import Run, group, read_runs

_RESAMPLES = 2000
_HEADING = "| Config | Runs | At frame |"
#: How many configs share a pair of plots, and the characters in a line of its legend.
_PER_PLOT, _LABEL_WIDTH = 8, 44


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean over the first axis, without its lowest and highest quarter (rounded down)."""
    cut = len(values) // 4
    middle = np.sort(values, 0)[cut : len(values) - cut].mean(0)
    return np.where(np.isnan(values).any(0), np.nan, middle)  # Sorting would cut a NaN off as the highest.


def summarize(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of `[runs, ...]`: the interquartile mean, and the ends of its 95% bootstrap interval."""
    resamples = np.random.default_rng(0).integers(len(values), size=(len(values), _RESAMPLES))
    low, high = np.percentile(interquartile_mean(values[resamples]), [2.5, 97.5], axis=0)
    return interquartile_mean(values), low, high


def _aligned(runs: Sequence[Run], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """A grid up to where the shortest run ends, and every run's values on it."""
    end = min(getattr(run, axis)[-1] for run in runs)
    grid = np.linspace(min(max(getattr(run, axis)[0] for run in runs), end), end, 100)
    return grid, np.stack([np.interp(grid, getattr(run, axis), run.values) for run in runs])


def report(
    runs: Sequence[str | pathlib.Path], output: str | pathlib.Path = "report", *, metric: str = "val/return"
) -> str:
    """Write curves.png and table.md for runs grouped by config, and return the table.

    A group is scored where its shortest run ends.

    Args:
        runs: Folders that hold runs, at any depth.
        output: The folder to write to.
        metric: What to plot and score.
    """
    figure = require("matplotlib.figure", "report", "report").Figure(layout="constrained")
    picture, table = (pathlib.Path(output, name) for name in ("curves.png", "table.md"))
    is_ours = table.is_file() and table.read_bytes().startswith(_HEADING.encode())
    if not is_ours and (table.exists() or picture.exists()):
        raise ConfigError(
            f"output: {output} has a table.md or curves.png that is no report's. Choose another."
        )
    groups = group(read_runs([runs] if isinstance(runs, (str, pathlib.Path)) else runs, metric))
    if len(groups) > _PER_PLOT or any(_short(label).endswith("...") for label in groups):
        # The legend may cut a label short, and its number then leads to the table.
        groups = {f"{number}: {label}": members for number, (label, members) in enumerate(groups.items(), 1)}
    logged = {label: [run for run in members if len(run.values)] for label, members in groups.items()}
    lines = [f"{_HEADING} {_plain(metric)} (IQM) | 95% interval |", "|---|---|---|---|---|"]
    lines += [f"| {_plain(label)} | {_cells(logged[label], len(groups[label]))} |" for label in groups]
    _draw(figure, {label: members for label, members in logged.items() if members}, metric)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    text = "\n".join(lines) + "\n"
    write_files({picture: png.getvalue(), table: text.encode()})
    return text


def _cells(runs: Sequence[Run], total: int) -> str:
    """A group's cells after its label. Of its `total` runs, these have logged the metric."""
    count = f"{total}" if len(runs) == total else f"{len(runs)} of {total}"
    if not runs:
        return f"{count} | | not logged |"
    grid, values = _aligned(runs, "frames")
    middle, low, high = map(_number, summarize(values[:, -1]))
    where = f"{grid[-1]:,.0f}"
    if (longest := max(run.frames[-1] for run in runs)) > grid[-1]:
        where += f" (longest run: {longest:,.0f})"
    return f"{count} | {where} | {middle} | {f'{low} to {high}' if len(runs) > 1 else 'one run'}"


def _number(value: np.ndarray) -> str:
    """One decimal, or three digits where that would hide the difference between rates or losses."""
    return f"{value:.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def _draw(figure: Any, groups: Mapping[str, Sequence[Run]], metric: str) -> None:
    """A row of two plots and a legend for every few configs, all on one scale."""
    rows = math.ceil(len(groups) / _PER_PLOT)
    figure.set_size_inches(14, 4 * rows)
    plots = figure.subplots(rows, 2, sharex="col", sharey=True, squeeze=False)
    for number, (label, runs) in enumerate(tqdm(groups.items(), "Reporting", unit=" configs")):
        row, color = number // _PER_PLOT, f"C{number % _PER_PLOT}"
        for axis, plot in zip(("frames", "seconds"), plots[row], strict=True):
            grid, values = _aligned(runs, axis)
            middle, low, high = summarize(values)
            for run in runs:
                plot.plot(getattr(run, axis), run.values, color=color, alpha=0.3, linewidth=0.7)
            plot.fill_between(grid, low, high, color=color, alpha=0.15, linewidth=0)
            plot.plot(grid, middle, color=color, linewidth=2, marker="o", markevery=[-1], label=_short(label))
    for by_frames, by_time in plots:
        by_frames.set_ylabel(metric, parse_math=False)
        for plot, name in ((by_frames, "frames"), (by_time, "wall time (s)")):
            plot.set_xlabel(name)
            plot.tick_params(labelbottom=True)
            plot.grid(alpha=0.25)
        legend = by_time.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)


def _short(label: str) -> str:
    """At most two lines, with the long fractions that a search draws rounded to three digits."""
    label = re.sub(r"(?<==)-?\d+\.\d{7,}(e-\d+)?(?!\S)", lambda found: f"{float(found[0]):.3g}", label)
    return textwrap.fill(label, _LABEL_WIDTH, max_lines=2, placeholder=" ...")


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, within one cell. An underscore inside a word means nothing."""
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
