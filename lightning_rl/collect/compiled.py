"""Acting and stepping as one compiled graph, for a vector env that is written in torch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_rl.collect.acting import Acting
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.source import Chunk
from lightning_rl.core.fields import DONE, Fields
from lightning_rl.envs import wrappers
from lightning_rl.envs.vector import Vector
from lightning_rl.errors import ConfigError
from lightning_rl.specs import Key

_DRAWS = (torch.rand, torch.randn, torch.randint, torch.randperm)


class _MoreInputs(Exception):
    """The trace has found something that its graph must be given, so it starts again."""


class CompiledCollector(Collector):
    """Takes each exploring step in one call of a pure function.

    Its inputs are the row, the tensor attributes that the env's `step` replaces, and what `step` draws from
    generators of its own, which no graph can hold. A first trace finds the last two.

    Args:
        accelerate: Compiles a function, given it and the objects whose attributes it reads.
    """

    envs: Vector

    def __init__(
        self, envs: Vector, acting: Acting, accelerate: Callable[..., Callable[[Fields], Fields]]
    ) -> None:
        if envs.device is None:
            raise ConfigError(
                "compile=True: the env's metadata calls it traceable, but it returns no torch tensors."
            )
        super().__init__(envs, acting)
        self._layers = list(wrappers.layers(envs.env))
        self._attributes: dict[Key, tuple[Any, str]] = {}
        self._draws: dict[Key, functools.partial[Tensor]] = {}
        self._graph = accelerate(self._step, self._layers)

    @torch.no_grad()
    def collect(self, steps: int, random_steps: int = 0) -> Chunk:
        if random_steps:
            return super().collect(steps, random_steps)
        self.acting.refresh()
        self.envs.forget_actions()  # Taken again eagerly, they would round otherwise.
        tensors = self.acting.tensors
        rows = [tensors | self._read_attributes()]
        while len(rows) <= steps:
            try:
                rows.append(self._graph(rows[-1] | {key: draw() for key, draw in self._draws.items()}))
            except _MoreInputs:
                rows[-1] = self._read_attributes() | rows[-1]
        arrays = {
            key: torch.stack([row[key] for row in (rows[:-1] if key in self._inputs else rows[1:])], 1)
            for key in self._row
        }
        for key, tensor in tensors.items():
            tensor.copy_(rows[-1][key])
        for key, place in self._attributes.items():
            setattr(*place, rows[-1][key])
        (lost, self._lost), env_warnings = (self._lost, None), self.envs.env_warnings.copy()
        self.envs.env_warnings.clear()
        return self._chunk(arrays, steps, lost, env_warnings)

    def _read_attributes(self) -> Fields:
        return {key: getattr(*place) for key, place in self._attributes.items()}

    def _step(self, given: Fields) -> Fields:
        row = {key: given[key].clone() for key in self.acting.tensors}
        for key, value in self.acting.choose(given, "explore").items():
            row[key].copy_(value)
        with self._as_pure(given, row):
            self.envs.on(row).advance()
        return row | {key: row[key].masked_fill(row[DONE], 0) for key in self.acting.states}

    @contextlib.contextmanager
    def _as_pure(self, given: Fields, results: Fields) -> Iterator[None]:
        """Lend the env its attributes and draws from `given`, and put its new attributes in `results`."""
        for key, place in self._attributes.items():
            setattr(*place, given[key].clone())
        before = [dict(vars(layer)) for layer in self._layers]
        with _OwnDraws(given) as draws:
            yield
        replaced: dict[Key, tuple[Any, str]] = {
            ("_attribute", str(i), name): (layer, name)
            for i, layer in enumerate(self._layers)
            for name, old in before[i].items()
            if isinstance(old, Tensor) and getattr(layer, name) is not old
        }
        if replaced.keys() - given.keys() or _calls(draws.made) != _calls(self._draws):
            self._attributes, self._draws = self._attributes | replaced, draws.made
            raise _MoreInputs
        for key, place in self._attributes.items():
            old, new = given[key], getattr(*place)
            if not isinstance(new, Tensor) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ConfigError(
                    f"compile=True: the env's step must keep the shape and dtype that reset gave {place[1]}, "
                    f"which are {list(old.shape)} and {old.dtype}."
                )
            results[key] = new


def _calls(draws: dict[Key, functools.partial[Tensor]]) -> list[Any]:
    return [(draw.func, draw.args, draw.keywords) for draw in draws.values()]


class _OwnDraws(TorchFunctionMode):
    """Answers calls that name a generator with the tensors in `given`, and notes them as `made`."""

    def __init__(self, given: Fields) -> None:
        super().__init__()
        self._given = given
        self.made: dict[Key, functools.partial[Tensor]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (kwargs := kwargs or {}).get("generator") is None:
            return func(*args, **kwargs)
        if func not in _DRAWS:
            raise ConfigError(
                f"compile=True: the env's step gives its generator to {func.__name__}. Draw with torch.rand, "
                "randn, randint or randperm, and scale the result."
            )
        key = ("_draw", str(len(self.made)))
        self.made[key] = functools.partial(func, *args, **kwargs)
        if key in self._given:
            return self._given[key].clone()
        return func(*args, **{name: value for name, value in kwargs.items() if name != "generator"})
