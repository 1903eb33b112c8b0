"""A search's space as Optuna's distributions, and the choice of a trial that has not been trained yet."""

import inspect
import itertools
import random
import re
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from lightning_rl.cli.parts import Part
from lightning_rl.core import configs
from lightning_rl.errors import ConfigError


def distribution(name: str, given: Any, parts: Mapping[str, Part]) -> BaseDistribution:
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


def ended(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that were trained to their end, pruned, or failed by themselves."""
    return [
        t for t in study.trials if t.state.is_finished() and not {"interrupted", "repeat"} & {*t.user_attrs}
    ]


def new_trial(study: optuna.Study, distributions: dict[str, BaseDistribution]) -> optuna.Trial | None:
    """A trial unlike any that has ended, or None if the space has no more."""
    while True:
        done = {_point(trial.params) for trial in ended(study)}
        taken = done | {_point(trial.params) for trial in study.get_trials(states=[TrialState.RUNNING])}
        # One that seems to be running may have been killed, so it is taken again, but only at the end.
        spare = _untried(distributions, taken) or _untried(distributions, done)
        if spare is None:
            return None
        trial = study.ask(distributions)
        if _point(trial.params) not in taken - {_point(spare)}:
            return trial
        trial.set_user_attr("repeat", True)
        study.tell(trial, state=TrialState.FAIL)
        study.enqueue_trial(spare)


def _point(params: Mapping[str, Any]) -> frozenset[tuple[str, Any]]:
    """A trial's values, without the rounding errors of a fractional `step`."""
    return frozenset((name, f"{v:.12g}" if isinstance(v, float) else v) for name, v in params.items())


def _untried(
    distributions: Mapping[str, Any], tried: set[frozenset[tuple[str, Any]]]
) -> dict[str, Any] | None:
    """A random point that is not among those tried. One more value than those for each option is enough."""
    rng, axes, enough = random.Random(), [], len(tried) + 1
    for each in distributions.values():
        if isinstance(each, CategoricalDistribution):
            axes.append(rng.sample(each.choices, len(each.choices)))
        elif each.step:
            count = round((each.high - each.low) / each.step) + 1
            steps = rng.sample(range(count), min(count, enough))
            axes.append([min(each.low + step * each.step, each.high) for step in steps])
        else:
            axes.append([rng.uniform(each.low, each.high)])
    points = (dict(zip(distributions, values, strict=True)) for values in itertools.product(*axes))
    return next((point for point in points if _point(point) not in tried), None)
