"""A table that compares runs over seeds, their learning curves, and a page with both."""

import io
import math
import pathlib
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_rl.checkpoint.io import write_files
from lightning_rl.errors import ConfigError, local_path, require
from lightning_rl.tools import page
from lightning_rl.tools.comparing import (
    Estimate,
    difference,
    interquartile_mean,
    probability_of_improvement,
    score,
)
from lightning_rl.tools.diagnosing import Diagnosis
from lightning_rl.tools.runs import Run, group, read_runs

_HEADINGS = ["Config", "Runs", "At frame"]
#: What is scored if the user names no metric, the best first.
_SCORES = [f"{stage}/{name}" for stage in ("test", "val") for name in ("return", "estimated_return", "loss")]
_SCORES.append("train/return")
#: How many configs share a pair of plots, and the characters in a line of its legend.
_PER_PLOT, _LABEL_WIDTH = 8, 44
_NOTE = (
    "Each run counts as one value, and IQM is the mean without the lowest and highest quarter of them. Each "
    "config is compared with the first one of its env. Brackets hold 95% intervals, and a comparison is "
    "undecided while that of the difference holds 0. The plots show each run, their range and their IQM."
)

Groups = Mapping[str, Sequence[Run]]


def report(
    runs: Sequence[str | pathlib.Path],
    output: str | pathlib.Path = "report",
    *,
    metric: str | None = None,
    labels: Sequence[str] = (),
) -> str:
    """Compare runs, grouped by config. Write table.md, curves.png and report.html, and return the table.

    Each group is compared with the first one of its env, in the order of the folders.

    Args:
        runs: Folders that hold runs, at any depth.
        output: The folder to write to.
        metric: What to score and plot. If unset, the mean of each run's test episodes is scored and its
            validations are plotted; without tests, validations are scored too.
        labels: A name for each of the folders. Runs with different names are never pooled.
    """
    figure = require("matplotlib.figure", "report", "report").Figure(layout="constrained")
    target = local_path("output", output)
    picture, table, html = (target / name for name in ("curves.png", "table.md", "report.html"))
    is_ours = _begins(table, f"| {' | '.join(_HEADINGS)} |")
    for file, may_go in ((table, is_ours), (picture, is_ours), (html, _begins(html, page.START))):
        if file.exists() and not may_go:
            raise ConfigError(f"output: {output} has a {file.name} that is no report's. Choose another.")
    folders = [runs] if isinstance(runs, (str, pathlib.Path)) else runs
    groups = _grouped(read_runs(folders, metric), folders, [labels] if isinstance(labels, str) else labels)
    if len(groups) > _PER_PLOT or any(_short(label).endswith("...") for label in groups):
        # The legend may cut a label short, and its number then leads to the table.
        groups = {f"{number}: {label}": members for number, (label, members) in enumerate(groups.items(), 1)}
    metric = metric or _most_logged(groups, _SCORES)
    # A test is one point, and no curve.
    plotted = _most_logged(groups, [re.sub("^test/", stage, metric) for stage in ("val/", "train/", "test/")])

    cells = _table(groups, metric)
    _draw(figure, {label: own for label in groups if (own := _having(groups[label], plotted))}, plotted)
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    diagnoses = {label: [Diagnosis.of(run) for run in members] for label, members in groups.items()}
    headings, *rows = ("".join(f"| {_plain(cell)} " if cell else "| " for cell in row) + "|" for row in cells)
    text = "\n".join([headings, "|---" * len(cells[0]) + "|", *rows]) + "\n"
    texts = {table: text, html: page.page(cells, _NOTE, png.getvalue(), diagnoses)}
    write_files(
        {picture: png.getvalue()} | {file: own.encode(errors="replace") for file, own in texts.items()}
    )
    return text


def _begins(file: pathlib.Path, start: str) -> bool:
    return file.is_file() and file.read_bytes().startswith(start.encode())


def _grouped(runs: list[Run], folders: Sequence[str | pathlib.Path], labels: Sequence[str]) -> Groups:
    """In the order of the folders. A run belongs to the innermost one that holds it."""
    if labels and len(labels) != len(folders):
        raise ConfigError(f"labels: give one for each of the {len(folders)} folders, not {len(labels)}.")
    roots = [pathlib.Path(folder).resolve() for folder in folders]

    def place(run: Run) -> int:
        return roots.index(next(root for root in (run.folder, *run.folder.parents) if root in roots))

    runs = sorted(runs, key=place)
    if not labels:
        return group(runs)
    if empty := {*range(len(labels))} - {*map(place, runs)}:
        number = min(empty)
        raise ConfigError(f"labels: {folders[number]} holds no run of its own to call {labels[number]}.")
    groups: dict[str, list[Run]] = {}
    for name in dict.fromkeys(labels):
        for label, members in group([run for run in runs if labels[place(run)] == name], name).items():
            groups[f"{label} ({len(groups) + 1})" if label in groups else label] = members
    return groups


def _having(runs: Sequence[Run], metric: str) -> list[Run]:
    return [run.of(metric) for run in runs if metric in run.log.curves]


def _most_logged(groups: Groups, metrics: Sequence[str]) -> str:
    """The first of the metrics that the most groups have."""
    counts = [
        sum(any(name in run.log.curves for run in runs) for runs in groups.values()) for name in metrics
    ]
    if not any(counts):
        raise ConfigError("metric: no run there has logged a return. Name another metric to score.")
    return metrics[counts.index(max(counts))]


def _aligned(runs: Sequence[Run], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """A grid up to where the shortest run ends, and every run's values on it."""
    end = min(getattr(run, axis)[-1] for run in runs)
    grid = np.linspace(min(max(getattr(run, axis)[0] for run in runs), end), end, 100)
    return grid, np.stack([np.interp(grid, getattr(run, axis), run.values) for run in runs])


def _table(groups: Groups, metric: str) -> list[list[str]]:
    """The headings and rows, as plain text. A group is scored where its shortest run ends."""
    rows = [[*_HEADINGS, f"{metric} (IQM)", "95% interval"]]
    baselines: dict[str, tuple[list[str], np.ndarray]] = {}
    for label, members in groups.items():
        runs = _having(members, metric)
        count = f"{len(runs)}" if len(runs) == len(members) else f"{len(runs)} of {len(members)}"
        if not runs:
            rows.append([label, count, "", "not logged", ""])
            continue
        grid, curves = _aligned(runs, "frames")
        where, values = f"{grid[-1]:,.0f}", curves[:, -1]
        if (longest := max(run.frames[-1] for run in runs)) > grid[-1]:
            where += f" (longest run: {longest:,.0f})"
        middle, low, high = map(_number, score(values))
        rows.append(row := [label, count, where, middle, f"{low} to {high}" if len(runs) > 1 else "one run"])
        first, baseline = baselines.setdefault(str(runs[0].options.get("env")), (row, values))
        if first is not row:
            rows[0][5:] = ["Difference", "Probability of improvement", "Verdict"]
            first[5:] = ["", "", "baseline"]
            row += _comparison(values, baseline, metric)
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def _comparison(values: np.ndarray, baseline: np.ndarray, metric: str) -> list[str]:
    sign = -1 if metric.endswith("loss") else 1
    words = ("better", "worse")[::sign] if metric.endswith(("return", "loss")) else ("higher", "lower")
    change, chance = difference(values, baseline), probability_of_improvement(sign * values, sign * baseline)
    verdict = words[0] if change.low > 0 else words[1] if change.high < 0 else "undecided"
    if min(len(values), len(baseline)) < 2:
        verdict = "needs more seeds"
    return [_with_interval(change, _number), _with_interval(chance, "{:.2f}".format), verdict]


def _with_interval(estimate: Estimate, show: Callable[[float], str]) -> str:
    value, low, high = map(show, estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def _number(value: float) -> str:
    """One decimal, or three digits where that would hide the difference between rates or losses."""
    return f"{value:.1f}" if abs(value) >= 10 else str(float(f"{value:.3g}"))


def _draw(figure: Any, groups: Groups, metric: str) -> None:
    """A row of two plots and a legend for every few configs, all on one scale."""
    rows = math.ceil(len(groups) / _PER_PLOT)
    figure.set_size_inches(14, 4 * rows)
    plots = figure.subplots(rows, 2, sharex="col", sharey=True, squeeze=False)
    for number, (label, runs) in enumerate(tqdm(groups.items(), "Reporting", unit=" configs")):
        row, color = number // _PER_PLOT, f"C{number % _PER_PLOT}"
        for axis, plot in zip(("frames", "seconds"), plots[row], strict=True):
            grid, values = _aligned(runs, axis)
            middle, low, high = interquartile_mean(values), values.min(0), values.max(0)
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
    label = re.sub("^_", " _", label)  # Matplotlib would leave it out of the legend.
    label = re.sub(r"(?<==)-?\d+\.\d{7,}(e-\d+)?(?!\S)", lambda found: f"{float(found[0]):.3g}", label)
    return textwrap.fill(label, _LABEL_WIDTH, max_lines=2, placeholder=" ...")


def _plain(text: str) -> str:
    """Text that Markdown shows as it is, within one cell. An underscore inside a word means nothing."""
    return re.sub(r"([\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
