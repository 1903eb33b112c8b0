"""The options that a search or a population varies, as Optuna's distributions."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lightning_rl.cli.options import merge
from lightning_rl.cli.parts import Part
from lightning_rl.core import configs
from lightning_rl.errors import ConfigError

Space: TypeAlias = dict[str, BaseDistribution]
#: The options that are the same for every trial.
_FIXED = ("data.seed", "data.test_episodes", "data.test_envs")


def read_space(given: Mapping[str, Any], words: list[str]) -> Space:
    """The distribution of each option, for a run with these words."""
    if not given:
        raise ConfigError("space names no option.")
    for name in given:
        if not re.match(r"(model|data)\.", str(name)) or name.replace(".init_args.", ".") in _FIXED:
            raise ConfigError(
                f"space: {name} must be an option under model. or data., but not a seed or test."
            )
    parts = merge([*words, *(f"--{name}=0" for name in given)]).parts  # It checks the names.
    return {name: _distribution(name, each, parts) for name, each in given.items()}


def values_of(point: Mapping[str, Any]) -> dict[str, Any]:
    """The options at a point of a space, where a choice is text."""
    return {name: configs.parse_option(v) if isinstance(v, str) else v for name, v in point.items()}


def _distribution(name: str, given: Any, parts: Mapping[str, Part]) -> BaseDistribution:
    """What the option `name` is drawn from, given a list of choices or a range."""
    try:
        if isinstance(given, list):  # Each as text, since it may be a list or a mapping.
            return CategoricalDistribution([configs.dump(choice, line=True) for choice in given])
        is_whole = all(isinstance(given[key], int) for key in {"low", "high", *given} - {"log"})
        declared = _declared_types(name, parts)
        if "float" in declared or not (is_whole or "int" in declared):
            return FloatDistribution(**given)
        if not is_whole:
            raise ValueError("this option takes whole numbers.")
        if "int" not in declared and "step" not in given:
            raise ValueError("write low as a fraction, such as 1.0, or add step: 1 for whole numbers.")
        return IntDistribution(**given)
    except (TypeError, KeyError, ValueError) as error:
        raise ConfigError(
            f"space: {name} must be a list of choices or {{low, high, log, step}}: {error}"
        ) from error


def _declared_types(name: str, parts: Mapping[str, Part]) -> list[str]:
    """The words in an option's annotation. One that lies within another, as in `env_kwargs`, has none."""
    part, argument = name.replace(".init_args.", ".").split(".", 1)
    for base in parts[part].resolve().__mro__[:-1]:
        found = inspect.signature(vars(base).get("__init__", lambda: None)).parameters
        if argument in found:
            return re.findall(r"\w+", str(found[argument].annotation))
    return []
