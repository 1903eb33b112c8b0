"""One run of a sweep. Its folder says how far it has come, so training it again goes on from there."""

import dataclasses
import json
import math
import os
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl.callbacks.attached import agent_of, data_of
from lightning_rl.checkpoint import io
from lightning_rl.cli.schedule import Pause, flags
from lightning_rl.cli.training import RLCLI, resuming

_TEST_SCORES = ("test/return", "test/estimated_return", "test/loss")
_LAST = "**/checkpoints/last.ckpt"


class Validation(NamedTuple):
    """A higher `score` is better, so a loss is negated. `excess` is by how much it exceeds any limits."""

    frames: int
    score: float
    excess: float


@dataclasses.dataclass
class Outcome:
    """What is known of a run.

    Attributes:
        metric: The name of the validations' score.
        threads: The counts of torch threads that it has learnt with.
        frames: Where it is paused, unless it has ended.
        result: The metrics of its test, once it has ended.
    """

    validations: list[Validation] = dataclasses.field(default_factory=list)
    metric: str | None = None
    threads: list[int] = dataclasses.field(default_factory=list)
    is_pruned: bool = False
    frames: int | None = None
    result: dict[str, float] | None = None

    def within_limits(self) -> dict[int, float]:
        """The scores of the validations that kept to the agent's limits, by their number from 1."""
        return {step: each.score for step, each in enumerate(self.validations, 1) if not each.excess}

    def test_score(self) -> float:
        """The return or the loss of its test, or NaN without one."""
        result = self.result or {}
        return next((result[name] for name in _TEST_SCORES if name in result), math.nan)

    def shown(self, score: float) -> str:
        """A validation's score in words."""
        name = (self.metric or "return").removeprefix("val/").replace("_", " ")
        return f"{name}: {-score if name == 'loss' else score:.5g}"


@dataclasses.dataclass(frozen=True)
class Trial:
    """A task that trains one run.

    Attributes:
        options: What it sets beyond the sweep's words.
        until: The frame at which to pause, if not the run's end.
        medians: For each number of a validation, the score that the best one so far must reach.
    """

    name: str
    folder: pathlib.Path
    options: Mapping[str, Any]
    until: int | None = None
    medians: Mapping[int, float] = dataclasses.field(default_factory=dict)

    def __call__(self, words: list[str]) -> Outcome:
        notes, result, last = _Notes(self), self.folder / "result.json", next(self.folder.glob(_LAST), None)
        outcome = notes.outcome
        if not result.exists():
            # A signal may have saved it beyond `until`, but before the validation that ends its round.
            ends = [each.frames for each in outcome.validations if self.until and each.frames >= self.until]
            if last and ends and (frames := _frames_of(last)) in ends:
                return dataclasses.replace(outcome, frames=frames)
            where = resuming(last) if last else flags({"trainer.default_root_dir": str(self.folder)})
            pause = Pause(self.until) if self.until else None
            run = Run([*words, *flags(self.options), *where], [notes, *filter(None, [pause])])
            if pause and pause.path:
                return dataclasses.replace(outcome, frames=run.model.frames)
            io.write_files({result: json.dumps(run.result).encode()})
        return dataclasses.replace(outcome, result=json.loads(result.read_text()))


def runs_in(folder: pathlib.Path) -> list[pathlib.Path]:
    """The runs in a folder, if it exists, without any attempt that was killed before its first checkpoint."""
    return sorted(last.parent.parent for last in folder.glob(_LAST)) or ([folder] if folder.exists() else [])


def _frames_of(path: pathlib.Path) -> int:
    return int(io.read(path, leave=io.TENSORS)["state_dict"]["_extra_state"]["frames"])


class Run(RLCLI):
    """`fit` with further callbacks."""

    def __init__(self, words: list[str], callbacks: Sequence[Callback]) -> None:
        self._pauses = [callback for callback in callbacks if isinstance(callback, Pause)]
        super().__init__(args=["fit", *words], trainer_defaults={"callbacks": [*callbacks]})

    def fit(self, **arguments: Any) -> None:
        self.trainer.fit(**arguments)  # After a signal, it is the sweep's command that goes on.

    def after_fit(self) -> None:
        if not any(pause.path for pause in self._pauses):
            super().after_fit()


class _Notes(Callback):
    """Keeps a trial's `Outcome` in its folder, ahead of each checkpoint, and ends a run that is pruned."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._path = trial, trial.folder / "validations.json"
        self.outcome = Outcome(**json.loads(self._path.read_text())) if self._path.exists() else Outcome()
        self.outcome.validations = [Validation(*each) for each in self.outcome.validations]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # Lightning would put them beside the files of the user's own logger, where a resume would not look.
        folder = self._trial.folder.resolve()
        if not pathlib.Path(trainer.log_dir or os.sep).resolve().is_relative_to(folder):
            for saver in trainer.checkpoint_callbacks:
                if isinstance(saver, ModelCheckpoint) and saver.dirpath is None:
                    saver.dirpath = str(folder / "checkpoints")

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # What a killed run did after its last checkpoint is done again.
        outcome, frames = self.outcome, agent_of(trainer).frames
        outcome.validations = [each for each in outcome.validations if each.frames <= frames]

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        outcome, agent, data = self.outcome, agent_of(trainer), data_of(trainer)
        excess = sum(max(float(over.mean()), 0.0) for over in agent.extensions.excesses(data.validated))
        score = data.sign * float(trainer.callback_metrics.get(data.score, math.nan))
        earlier = [each for each in outcome.validations if each.frames < agent.frames]
        outcome.validations = [*earlier, Validation(agent.frames, score, excess)]
        outcome.metric, outcome.threads = data.score, sorted({*outcome.threads, torch.get_num_threads()})
        median = self._trial.medians.get(len(outcome.validations))
        outcome.is_pruned = (
            not excess and median is not None and max(outcome.within_limits().values()) < median
        )
        trainer.should_stop |= outcome.is_pruned
        io.write_files({self._path: json.dumps(dataclasses.asdict(outcome)).encode()})
