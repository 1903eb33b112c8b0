"""Several seeds of a config, or a search over its options."""

import hashlib
import json
import logging
import math
import pathlib
import pprint
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback

from lightning_rl.checkpoint.io import write_files
from lightning_rl.cli import spaces
from lightning_rl.cli.options import BASES, merge
from lightning_rl.cli.training import RLCLI
from lightning_rl.core import configs, credentials, names
from lightning_rl.errors import ConfigError, RunError, check_int, require

_log = logging.getLogger(__name__)
#: What a sweep leaves in its folder, once it has trained anything.
_RESULTS = ("seed_*/**/*.ckpt", "seed_*/result.json", "trial_*", "study.db", "best.yaml")
#: The options that a search sets for every trial.
_FIXED = ("data.seed", "data.test_episodes", "data.test_envs")


def sweep(
    config: str,
    output: str | pathlib.Path = "sweep",
    *,
    seeds: Sequence[int] = (),
    space: str | pathlib.Path | Mapping[str, Any] | None = None,
    trials: int | None = None,
    storage: str | None = None,
) -> dict[Any, Any]:
    """Train a config on several seeds, or search its options. Run it again to go on.

    Without `space`, returns each seed's test return: None if it failed, and NaN if there is no test.
    With it, writes best.yaml and returns the best options.

    Args:
        config: A config file for `fit`.
        output: The folder for the runs.
        seeds: The seeds to train: by default 0, 1 and 2, or in a search only 0.
        space: A YAML file, or a mapping, from options such as `model.lr` to a list of choices or
            to `{low, high, log, step}`. A trial's score is its best validation within any limits.
        trials: How many trials the search is to have in all: by default 20. None is trained twice.
        storage: A database URL that several machines can share; by default SQLite in `output`.
    """
    folder, base = pathlib.Path(output), configs.read(config)
    if space is None and (trials is not None or storage):
        raise ConfigError(f"{'storage' if storage else 'trials'} applies to a search. Give a space too.")
    words, seeds = [f"--config={config}", *_on_one_device(base)], [*dict.fromkeys(seeds)]
    merge(words)  # A fault in the config would fail every run alike.
    noted, content = folder / "base.json", json.dumps(credentials.hide(base), skipkeys=True)
    if any(any(folder.glob(pattern)) for pattern in _RESULTS) and not (
        noted.exists() and _comparable(noted.read_text()) == _comparable(content)
    ):
        raise ConfigError(f"output: {folder} holds a sweep of another config. Choose a new folder.")
    write_files({noted: content.encode()})
    if space is None:
        return {seed: _seed(words, folder / f"seed_{seed}", seed) for seed in seeds or (0, 1, 2)}
    ranges = space if isinstance(space, Mapping) else configs.read(str(space))
    url = storage or f"sqlite:///{(folder / 'study.db').resolve().as_posix()}"
    count = check_int("trials", 20 if trials is None else trials)
    return _search(config, words, folder, seeds or (0,), ranges, count, url)


def _comparable(text: str) -> Any:
    return credentials.hide(json.loads(text, parse_constant=str))


def _on_one_device(config: Mapping[str, Any]) -> list[str]:
    """The options that keep a run on one device.

    A further rank would run the whole sweep again, and average its own trial's gradients with ours.
    """
    given = {f"trainer.{name}": value for name, value in (config.get("trainer") or {}).items()} | {**config}
    for name, single in (("devices", r"auto|1|\[\d+\]|\d+,"), ("num_nodes", "1"), ("strategy", "auto")):
        value = given.get(f"trainer.{name}")
        if value is not None and not re.fullmatch(single, str(value)):
            raise ConfigError(
                f"trainer.{name} is {value}, but a sweep trains each run on one device. Leave it out, or "
                "choose a device with trainer.devices: [INDEX]."
            )
    return ["--trainer.devices=1"] if given.get("trainer.devices") in (None, "auto") else []


def _seed(words: list[str], folder: pathlib.Path, seed: int) -> float | None:
    result = folder / "result.json"
    if not result.exists():
        last = next(folder.glob("lightning_logs/*/checkpoints/last.ckpt"), None)
        # Without a root of its own, a resumed run stays in its folder.
        where = [f"--ckpt_path={last}"] if last else []
        where.append(f"--trainer.default_root_dir={'null' if last else folder}")
        print(f"Seed {seed}")
        try:
            outcome = RLCLI(args=["fit", *words, f"--data.seed={seed}", *where]).result
        except ConfigError:
            raise
        except Exception:
            _log.exception("Seed %d failed.", seed)
            return None
        write_files({result: json.dumps(outcome).encode()})
    outcome = json.loads(result.read_text())
    return outcome.get("test/return", outcome.get("test/estimated_return", math.nan))


class _Scorer(Callback):
    """Reports the validations that keep to the agent's limits, and ends the run if Optuna prunes it."""

    def __init__(self, trial: Any, may_prune: bool) -> None:
        self.trial, self.may_prune, self.pruned = trial, may_prune, False
        self.returns: list[float] = []
        self.validations = 0

    def on_validation_end(self, trainer: Any, agent: Any) -> None:
        data = trainer.datamodule
        self.validations += not trainer.sanity_checking
        is_within = all(over.mean() <= 0 for over in agent.extensions.excesses(data.validated))
        if is_within and not trainer.sanity_checking:
            self.returns.append(float(trainer.callback_metrics[data.score]))
            if self.may_prune:
                self.trial.report(self.returns[-1], self.validations)
                self.pruned = self.trial.should_prune()
                trainer.should_stop |= self.pruned


def _check_unchanged(study: Any, config: str, distributions: dict[str, Any], seeds: Sequence[int]) -> None:
    for tried in (trial.distributions for trial in study.trials if trial.distributions):
        if changed := [
            name for name in {*tried, *distributions} if tried.get(name) != distributions.get(name)
        ]:
            raise ConfigError(
                f"space: the search so far differs in {min(changed)}. Choose a new output or storage."
            )
    if (before := study.user_attrs.get("seeds", [*seeds])) != [*seeds]:
        raise ConfigError(f"seeds: the search so far used {before}. Choose a new output or storage.")
    # Machines that share a storage may differ in their Trainer.
    learnt = {key: value for key, value in configs.read(config).items() if key.partition(".")[0] in BASES}
    digest = hashlib.sha256(pprint.pformat(credentials.hide(learnt)).encode()).hexdigest()
    if study.user_attrs.get("config", digest) != digest:
        raise ConfigError(f"storage: its study {study.study_name} is of another config. Rename this config.")
    study.set_user_attr("seeds", [*seeds])
    study.set_user_attr("config", digest)


def _search(
    config: str,
    words: list[str],
    folder: pathlib.Path,
    seeds: Sequence[int],
    space: Mapping[str, Any],
    trials: int,
    url: str,
) -> dict[str, Any]:
    optuna = require("optuna", "sweep", "A search")
    if not space:
        raise ConfigError("space names no option.")
    for name in space:
        if not re.match(r"(model|data)\.", name) or name in _FIXED:
            raise ConfigError(
                f"space: {name} must be an option under model. or data., but not a seed or test."
            )
    parts = merge([*words, *(f"--{name}=0" for name in space)]).parts  # It checks the names.
    distributions = {name: spaces.distribution(optuna, name, given, parts) for name, given in space.items()}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        pruner = optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2)
        options = {"study_name": pathlib.Path(config).stem, "direction": "maximize", "pruner": pruner}
        study = optuna.create_study(storage=url, load_if_exists=True, **options)
    except Exception as error:  # Each database driver has its own.
        raise ConfigError(f"storage: cannot open it: {str(error).splitlines()[0]}") from error
    if (folder / "best.yaml").exists() and not study.trials:
        raise ConfigError(f"output: {folder} holds the best.yaml of another search. Choose a new folder.")
    _check_unchanged(study, config, distributions, seeds)
    states = optuna.trial.TrialState

    def words_of(params: Mapping[str, Any]) -> list[str]:
        return [*words, *(f"--{name}={value}" for name, value in params.items())]

    while (done := len(spaces.ended(study))) < trials:
        if (trial := spaces.new_trial(optuna, study, distributions)) is None:
            print("Every point of the space has been tried.")
            break
        scores, root = [], folder / f"trial_{trial.number}"
        print(f"Trial {done + 1} of {trials}, in {root}: {trial.params}")
        try:
            for seed in seeds:
                scorer = _Scorer(trial, seed == seeds[0])
                more = [f"--data.seed={seed}", f"--trainer.default_root_dir={root}", "--data.test_episodes=0"]
                more.append("--data.test_envs=null")
                RLCLI(args=["fit", *words_of(trial.params), *more], trainer_defaults={"callbacks": [scorer]})
                if not scorer.validations:
                    raise RunError("A search needs validation, and the run had none.")
                if not scorer.returns:
                    raise RunError("No policy kept to the agent's limits in validation.")
                scores.append(max(scorer.returns))
                if scorer.pruned:
                    break
        except Exception as error:
            _log.error("Trial %d failed: %r", done + 1, error)
            study.tell(trial, state=states.FAIL)
        except BaseException:
            trial.set_user_attr("interrupted", True)
            study.tell(trial, state=states.FAIL)
            study.enqueue_trial(trial.params)
            raise
        else:
            study.tell(trial, *((None, states.PRUNED) if scorer.pruned else (statistics.mean(scores),)))
    if not study.get_trials(states=[states.COMPLETE]):
        raise RunError("Every trial failed; the messages above say why.")
    parts = merge(words_of(study.best_params)).parts
    best = {key: value for key, value in configs.read(config).items() if key.partition(".")[0] not in BASES}
    best |= {name: names.plain(part.to_config(), tuples=True) for name, part in parts.items()}
    write_files({folder / "best.yaml": configs.dump(credentials.hide(best)).encode()})
    print(f"Best validation return: {study.best_value:.5g}\nConfig: {folder / 'best.yaml'}")
    return {
        name: configs.parse_option(v) if isinstance(v, str) else v for name, v in study.best_params.items()
    }
