"""The cells of a log, or of a piece of one, as checked transitions."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from lightning_rl.core import names
from lightning_rl.core.fields import DONE, MASK, REWARD, TERMINATED, TRUNCATED, Fields, observation_dtype
from lightning_rl.datasets.cells import Column, read_columns
from lightning_rl.datasets.columns import DONE_NAMES, groups, mask_space, space_of
from lightning_rl.datasets.tables import Table, folded, listing
from lightning_rl.datasets.transitions import Transitions
from lightning_rl.envs.checks import forbidden, outside
from lightning_rl.envs.layout import Layout
from lightning_rl.errors import ConfigError
from lightning_rl.specs import EnvSpec, Key, Space

_EMPTY = "the cell is empty or marks a missing value."
#: For each leaf of a space: the names of its columns, and their values side by side.
_Leaves: TypeAlias = dict[Key, tuple[list[str], Column]]
#: For each column, of the rows so far: their sum, how many are not 0, and the largest size.
Totals: TypeAlias = dict[str, tuple[float, int, float]]


def successors(name: str) -> list[str]:
    return [f"next_{name}", f"{name}_next"]


def _text_columns(spec: EnvSpec, found: Mapping[str, _Leaves]) -> dict[str, str]:
    """The column of each part of the observation and action that has a text for each of its values."""
    texts = {}
    for key, leaf in (spec.observations | spec.actions).items():
        group, column = found[key[0]][key[1:]]
        if column.labels and leaf == Space.of(spaces.Discrete(len(column.labels)), key[0]):
            texts[".".join(key)] = group[0]
    return texts


class Log:
    """The rows that are not blank, by episode and then by time. It adds them to the totals `above` them."""

    def __init__(
        self,
        table: Table,
        meanings: dict[str, Any],
        cells: dict[str, Column],
        dtype: np.dtype[Any],
        above: Totals,
    ) -> None:
        self._table, self._meanings, self._cells, self._dtype = table, meanings, cells, dtype
        blank = np.logical_and.reduce([column.is_empty() for column in cells.values()])
        if blank.all():
            raise ConfigError(f"dataset: {table.title} has no rows.")
        self._order: np.ndarray = np.flatnonzero(~blank).astype(np.int32 if len(blank) < 2**31 else np.int64)
        for name in dict.fromkeys(self._names("reward", "action", "observation")):
            self._check_total(name, above)
        for name in self._names("time", "episode"):
            self._refuse(cells[name].is_empty()[self._order], name, _EMPTY)
            keys = self._keys(name)[self._order]
            if (keys[1:] < keys[:-1]).any():
                self._order = self._order[np.argsort(keys, kind="stable")]
        if len(self._order) < len(blank) or (self._order[1:] < self._order[:-1]).any():
            for column in cells.values():
                column.values = column.values[self._order]
        self._terminated, self._last, self._decides, self._shown = self._ends()

    def _check_total(self, name: str, above: Totals) -> None:
        values, end = self._cells[name].values, int(self._order[-1])
        if values.ndim > 1 or self._cells[name].labels is not None:
            return
        new, last = values[:end] if self._table.is_last else values, values[end]
        total, count, largest = above.get(name, (0, 0, 0))
        total, count = total + np.nansum(new, dtype=float), count + int(np.count_nonzero(new))
        above[name] = total, count, (largest := max(largest, float(np.fmax.reduce(abs(new), initial=0))))
        if self._table.is_last and np.isclose(total, last, 1e-4, 0) and count > 5 and largest < abs(last):
            raise self._table.error(end, name, "it is the sum of the rows above. Remove the row of totals.")

    def _unused(self, candidates: Sequence[str], meaning: str) -> tuple[str, np.ndarray] | None:
        """The first of these columns that has no meaning yet and could have this one, and its numbers."""
        used = {*map(folded, self._cells)}
        for name in candidates:
            if self._table.places(name) and folded(name) not in used:
                with contextlib.suppress(ConfigError):
                    column = read_columns(self._table, {name: [meaning]}, self._dtype, {})[name]
                    return name, column.values[self._order].reshape(len(self._order), -1)
        return None

    def check_order(self, candidates: Sequence[str]) -> None:
        """Ask about a column of times that disagrees with the order of the rows."""
        if found := self._unused(candidates, "time"):
            name, times = found
            problem = (
                f"it is earlier than the row before. In columns, set time to {name} to order the rows by it, "
                "or to None to keep their order."
            )
            self._refuse(np.append(False, (times[1:] < times[:-1]).any(1) & ~self._last[:-1]), name, problem)

    def check_successors(self, observed: Sequence[str]) -> None:
        """Ask about a column of next observations that disagrees with the following row."""
        for name in observed:
            if self._cells[name].labels is not None:
                continue
            seen = self._cells[name].values.reshape(len(self._order), -1)
            found = self._unused(successors(name), "reward")
            if found and found[1].shape == seen.shape:
                differs = ~np.isclose(found[1][:-1], seen[1:]).all(1) & ~self._last[:-1]
                problem = (
                    f"it is not the next row's {name}. In columns, give next_observation, or set that to "
                    "None to take it from the next row."
                )
                self._refuse(np.append(differs, False), found[0], problem)

    def _refuse(self, bad: np.ndarray, name: str, problem: str) -> None:
        if bad.any():
            rows = bad.reshape(len(bad), -1).any(1)
            raise self._table.error(int(self._order[rows].min()), name, problem)

    def _refuse_empty(self, name: str, needed: np.ndarray | bool) -> None:
        problem = f"{_EMPTY} Fill it in, or remove the episode."
        if self._cells[name].labels is not None:
            problem += " If a text such as NA is meant, list the column's texts under categories."
        self._refuse(self._cells[name].is_empty() & needed, name, problem)

    def _names(self, *meanings: str) -> list[str]:
        return list(names.strings([self._meanings.get(meaning) for meaning in meanings]))

    def _numbers(self, name: str) -> np.ndarray:
        column = self._cells[name]
        if column.labels is not None:
            raise ConfigError(f"columns: {name} holds categories, and must hold numbers.")
        if (size := column.values[0].size) != 1:
            raise ConfigError(f"columns: {name} must have one number in each row, not {size}.")
        return column.values.reshape(-1)

    def _keys(self, name: str) -> np.ndarray:
        """`[rows]`: the ids or times by which rows are ordered."""
        return self._numbers(name) if self._cells[name].labels is None else self._cells[name].values

    def _flag(self, meaning: str) -> np.ndarray:
        if meaning not in self._meanings:
            return np.zeros(len(self._order), bool)
        values = self._numbers(self._meanings[meaning])
        bad = (values != 0) & (values != 1) & ~np.isnan(values)
        problem = (
            f"{meaning} must be true or false, or 1 or 0. If this is no such flag, set {meaning} to None."
        )
        self._refuse(bad, self._meanings[meaning], problem)
        return values == 1

    def _ends(self) -> tuple[np.ndarray, ...]:
        """For each row, whether it terminates, ends an episode, has an action, precedes a row without."""
        terminated, truncated = self._flag("terminated"), self._flag("truncated")
        changes = np.append(np.zeros(len(self._order) - 1, bool), True)
        if "episode" in self._meanings:
            episode = self._keys(self._meanings["episode"])
            changes[:-1] = episode[1:] != episode[:-1]
        last = terminated | truncated | changes
        if folded(self._meanings.get("terminated", "")) in map(folded, DONE_NAMES):
            terminated &= ~truncated
        if "time" in self._meanings:
            time = self._keys(self._meanings["time"])
            again = np.append(False, (time[1:] == time[:-1]) & ~last[:-1])
            self._refuse(again, self._meanings["time"], "its episode has another row for this time.")
        # An episode's last row may hold only the observation that its last action led to.
        lacks_action = np.all([self._cells[name].is_empty() for name in self._names("action")], 0)
        decides = ~(last & ~terminated & lacks_action)
        for name in self._names("observation", "action_mask"):
            self._refuse_empty(name, True)
        for name in self._names("action", "reward", "terminated", "truncated", "next_observation", "info"):
            self._refuse_empty(name, decides)
        most = np.finfo(self._dtype).max
        for name, column in self._cells.items():
            is_huge = (column.values > most) | (column.values < -most)
            self._refuse(is_huge, name, "the number is infinite, or too large.")
        if not decides.any():
            raise ConfigError(f"dataset: {self._table.title} has no row with an action.")
        shown = np.append(~decides[1:], False) & ~changes
        return terminated, last | shown, decides, shown

    def _joined(self, group: list[str], cells: Mapping[str, Column]) -> Column:
        if len(group) == 1:
            return cells[group[0]]
        parts = [cells[name].values.reshape(len(cells[name].values), -1) for name in group]
        return Column(np.concatenate(parts, 1, dtype=np.result_type(self._dtype, *parts)))

    def transitions(
        self,
        known: Mapping[str, Any],
        listed: Mapping[str, Any],
        floats: torch.dtype,
        extremes: Mapping[str, Column] | None,
    ) -> Transitions:
        """The rows. Any `extremes` of a whole table suggest the action's space in place of their own."""
        terminated, last, decides, shown = self._terminated, self._last, self._decides, self._shown
        meanings, cells, fields = self._meanings, self._cells, dict(known)
        found: dict[str, _Leaves] = {}
        for meaning in ("observation", "action", "next_observation"):
            if meaning not in meanings:
                continue
            kind = meaning.removeprefix("next_")
            by_key = groups(meaning, meanings[meaning], fields.get(kind), cells)
            found[meaning] = {key: (group, self._joined(group, cells)) for key, group in by_key.items()}
            text = {
                name: labels for name in self._names(meaning) if (labels := cells[name].labels) is not None
            }
            if kind in fields and (
                unlisted := text.keys() - listed.keys() - known.get("categories", {}).keys()
            ):
                raise ConfigError(
                    f"columns: {min(unlisted)} holds text, and its space does not say which number each "
                    "stands for. List the texts in that order under categories."
                )
            fields["categories"] = fields.get("categories", {}) | text
            if kind not in fields:
                leaves = {key: column for key, (_, column) in found[meaning].items()}
                if extremes and meaning == "action":
                    leaves = {key: self._joined(group, extremes) for key, group in by_key.items()}
                fields[kind] = space_of(leaves, is_action=meaning == "action")
        spec = EnvSpec(**fields)
        if "text_columns" not in known:
            spec = dataclasses.replace(spec, text_columns=_text_columns(spec, found))
        for key, (group, column) in found.get("next_observation", {}).items():
            if column.labels != (own := found["observation"][key])[1].labels:
                raise ConfigError(f"columns: {group[0]} must have the same categories as {own[0][0]}.")
        if "action_mask" in meanings:
            spec = dataclasses.replace(spec, action_mask=spec.action_mask or "action_mask")
        layout = Layout(spec, tuple(meanings["info"]), floats)
        stored: Fields = {}
        for part, leaves_found in found.items():
            prefix = ("next", "observation") if part == "next_observation" else (part,)
            for key, _, leaf in getattr(spec, prefix[-1]).leaves(()):
                values = self._checked(part, *leaves_found[key], leaf, decides | (part == "observation"))
                stored[(*prefix, *key)] = values.to(layout.shapes()[(*prefix, *key)][1])
        if spec.action_mask:
            stored[MASK] = self._mask(spec)
            problem = "its row's action_mask forbids this action. Correct one of them."
            self._refuse(forbidden(stored, spec).numpy() & decides, self._names("action")[0], problem)
        numbers = {REWARD: meanings["reward"]} if "reward" in meanings else {}
        numbers |= {("next", "info", key): name for key, name in meanings["info"].items()}
        ends = {REWARD: np.zeros(len(last), self._dtype)}
        ends |= {key: self._numbers(name).astype(self._dtype) for key, name in numbers.items()}
        ends |= {TERMINATED: terminated, TRUNCATED: last & ~terminated, DONE: last}
        stored |= {key: torch.from_numpy(values)[:, None] for key, values in ends.items()}
        index = torch.from_numpy(np.flatnonzero(decides).astype(self._order.dtype))
        stops = None if "next_observation" in meanings else torch.from_numpy(last & decides & ~shown)
        no_rewards = "" if "reward" in meanings else f"{self._table.title} has {listing(self._table.names)}."
        return Transitions(layout, stored, index, stops, no_rewards)

    def _checked(
        self, meaning: str, group: list[str], column: Column, leaf: Space, used: np.ndarray
    ) -> torch.Tensor:
        if (size := column.values[0].size) != leaf.size:
            raise ConfigError(
                f"columns: {', '.join(group)} give {size} numbers in each row, but the "
                f"space of {meaning} is {leaf}."
            )
        values = column.values.reshape(-1, *leaf.shape)
        values = values if values.flags.writeable else values.copy()
        if not (leaf.is_box or used.all()):  # What integer a NaN turns into depends on the processor.
            values = np.nan_to_num(values)
        if not (leaf.is_box and leaf.dtype.startswith("float")):
            bad, given = values > np.floor(values), torch.from_numpy(values)
            if not leaf.is_box:
                bad |= outside(leaf, given).numpy()
            elif meaning != "action":  # Actions of a Box are held as floats.
                bad |= (given.to(observation_dtype(leaf, given.dtype)) != given).numpy()
            bad = bad.reshape(len(bad), -1) & used[:, None]
            name = group[int(bad.any(0).argmax())] if len(group) == leaf.size else " or ".join(group)
            self._refuse(bad, name, f"the value is not in the space of {meaning}, {leaf}.")
        return torch.from_numpy(values)

    def _mask(self, spec: EnvSpec) -> torch.Tensor:
        if "action_mask" not in self._meanings or "next_observation" in self._meanings:
            raise ConfigError(
                "columns: an action_mask needs the columns that hold it, and a log without next_observation. "
                "Give those, or set one of the two to None."
            )
        group, everywhere = self._names("action_mask"), np.ones(len(self._order), bool)
        column = self._joined(group, self._cells)
        return self._checked("action_mask", group, column, mask_space(spec), everywhere).bool()
