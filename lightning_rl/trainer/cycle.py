"""One call of `Trainer.fit`: the cycle, and the state that a checkpoint must hold."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities import rank_zero_warn

from lightning_rl.core.seeds import derive, global_state, restore_globals, seed_globals
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.extension import Cycle
from lightning_rl.networks.modes import running_statistics
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.schedules import Scheduled
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.optimization import Optimization
from lightning_rl.trainer.reporting import Reporter
from lightning_rl.trainer.signals import Signals
from lightning_rl.trainer.unwatched import Unwatched
from lightning_rl.update.scaling import LossScale
from lightning_rl.update.step import UpdateContext

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


class TrainingRun:
    """Joins an agent, its pipeline and a Trainer for the length of a fit.

    Args:
        agent: The agent.
        optimization: Its optimizers, not yet started.
        pipeline: Its data, not yet started.
        saved: The `run` entry of the checkpoint to resume from, if any.
        signals: Those that stop the run.
    """

    def __init__(
        self,
        agent: "RLModule",
        optimization: Optimization,
        pipeline: Pipeline,
        saved: dict[str, Any] | None,
        signals: Signals,
    ) -> None:
        trainer: Any = agent.trainer
        self._agent, self._trainer, self.pipeline = agent, trainer, pipeline
        self._ranks, self._device = pipeline.ranks, agent.device
        self._signals, self._unwatched = signals, Unwatched(trainer)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._scale = LossScale(scaler, agent.device) if scaler and scaler.is_enabled() else None
        # Lightning runs the whole step under autocast. Envs, backward and optimizers should not be.
        mixed = trainer.precision.endswith("mixed")
        off = functools.partial(torch.autocast, agent.device.type, enabled=False)
        self._full_precision = off if mixed else contextlib.nullcontext
        self._autocast = trainer.precision_plugin.forward_context if mixed else contextlib.nullcontext
        prepare = functools.partial(agent.prepare, with_next=agent.all_needs().next_features)
        # A team's losses prepare the rows of each role for themselves.
        context = UpdateContext(
            (lambda batch: batch) if agent.role_team else prepare,
            self._autocast,
            agent.max_grad_norm,
            self._ranks,
            self._scale,
        )
        self._optimization, self.engine = optimization, optimization.engine
        optimization.start(context, saved and saved.get("optimization"))
        self._schedules = [m for m in agent.own_modules() if isinstance(m, Scheduled)]
        self._moving = [schedule for schedule in self._schedules if schedule.function]
        layers = agent.own_modules() if self._ranks.size > 1 else ()
        self._statistics = [(layer, buffers) for layer in layers if (buffers := running_statistics(layer))]
        self._at_cycle_end = [
            part for member in agent.role_agents for part in member.extensions.having("on_cycle_end")
        ]
        self._members = agent.role_agents
        self._profiler = None if type(trainer.profiler) is PassThroughProfiler else trainer.profiler
        self._has_stepped = False
        self._in_cycle = False
        self._final: dict[str, Any] | None = None

        exact = pipeline.start(agent.frames, saved["ranks"] if saved else None)
        agent.commit_statistics(self._ranks)
        for part in (part for member in self._members for part in member.extensions.having("on_fit_start")):
            part.on_fit_start()
        for schedule in self._schedules:
            schedule.seek(agent.frames, pipeline.budget.total)
        optimization.rates.seek(agent.frames, pipeline.budget.total)
        seed_globals(derive(pipeline.seed, "training", agent.frames, self._ranks.rank))
        if saved:
            self.engine.load_state_dict(saved["engine"])
        if saved and exact and saved["ranks"][self._ranks.rank]["random"]:
            restore_globals(saved["ranks"][self._ranks.rank]["random"], self._device)
        elapsed = saved["elapsed"] if saved else 0.0
        self._reporter = Reporter(trainer, agent.frames, self.engine.updates, elapsed)

    def step(self) -> None:
        """Run the batch that Lightning has begun, and those after it that nothing watches."""
        self._unwatched.begin()
        while self._batch() and self._unwatched.go_on():
            pass

    def _batch(self) -> bool:
        """Run a batch's cycles, and log if that is due. Returns whether Lightning has nothing to act on."""
        pipeline, trainer = self.pipeline, self._trainer
        self.after_epoch()  # If a resume has skipped it.
        before, self._in_cycle, self._has_stepped = pipeline.frames, True, True
        with self._full_precision():
            self._optimization.catch_up()
            for _ in range(pipeline.settings.cycles_per_step):
                if not pipeline.finished:
                    self._cycle()
        self._in_cycle = False
        self._optimization.schedulers.after_batch()
        private_lightning.count_step(trainer)
        private_lightning.set_logger_step(trainer, pipeline.frames)
        interval = pipeline.settings.frames_per_log
        due = pipeline.frames // interval > before // interval
        trainer.log_every_n_steps = int(due)  # What users log with `self.log` goes out with ours.
        # Lightning validates before a stop that was asked for, but not before its own limit.
        trainer.should_stop |= pipeline.finished or trainer.global_step == trainer.max_steps
        if due:
            self.report()
        return not (due or trainer.should_stop or self._signals.received or self._optimization.is_busy)

    def after_epoch(self) -> None:
        """Step the schedulers that count epochs, if one is over."""
        self._optimization.schedulers.after_epoch(self.engine.updates)

    def _cycle(self) -> None:
        """Collect a chunk, then run the updates that it pays for."""
        start = time.perf_counter()
        updates = self._profiled("collect", self._collect)
        collected = time.perf_counter()
        self._profiled("update", self._learn, updates)
        self._reporter.seconds["collect"] += collected - start
        self._reporter.seconds["update"] += time.perf_counter() - collected

    def _profiled(self, name: str, function: Callable[..., Any], *args: Any) -> Any:
        if self._profiler is None:
            return function(*args)
        with self._profiler.profile(f"[RLModule]{name}"):
            return function(*args)

    def _collect(self) -> int:
        chunk = self.pipeline.collect()
        with self._autocast():
            return self.pipeline.admit(chunk)

    def _learn(self, updates: int) -> None:
        pipeline, engine, optimization = self.pipeline, self.engine, self._optimization
        is_busy, before = optimization.is_busy, (self._agent.frames, engine.updates)
        for minibatch in pipeline.minibatches(updates, self._device):
            pipeline.buffer.prioritize(engine.update(minibatch))
            if is_busy:
                optimization.after_update()
            if engine.halted:
                break
        for member in self._members:
            member.frames = pipeline.frames
        engine.finish_cycle(pipeline.frames)
        self._merge_statistics()
        for schedule in self._moving:
            schedule.seek(pipeline.frames, pipeline.budget.total)
        if optimization.rates.moving and not pipeline.finished:
            optimization.rates.seek(pipeline.frames, pipeline.budget.total)
            optimization.refresh()
        if self._at_cycle_end:
            self._end_cycle(*before)

    def _end_cycle(self, frames_before: int, updates_before: int) -> None:
        frames, updates, settings = self.pipeline.frames, self.engine.updates, self.pipeline.settings
        left = int(max(settings.total_frames - frames, 0) / self._ranks.size * settings.update_ratio)
        cycle = Cycle(frames, frames - frames_before, updates, updates - updates_before, left)
        with torch.no_grad():
            for part in self._at_cycle_end:
                part.on_cycle_end(cycle)
        self._optimization.catch_up()

    def _merge_statistics(self) -> None:
        # Only now, so that a chunk is acted on and learnt from under the same normalisation.
        self._agent.commit_statistics(self._ranks)
        # A layer in eval mode has not moved, and the mean of equal numbers may round.
        if buffers := [buffer for layer, own in self._statistics if layer.training for buffer in own]:
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            self._ranks.average_(flat)
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view_as(buffer))

    def after_step(self) -> None:
        """Agree over ranks on whether to stop, now that the callbacks have had their say."""
        if not self._has_stepped:
            raise ConfigError(
                "training_step collects and learns, so an override must call super().training_step(). "
                "To change what is learnt, override a loss or objectives."
            )
        private_lightning.run_timed_checkpoints(self._trainer)
        stops, signals = self._ranks.exchange(self._trainer.should_stop, self._signals.received)
        self._trainer.should_stop = any(stops)
        if any(signals):
            self._signals.act(max(signals), self._agent.frames)

    def report(self) -> None:
        """Log what has happened since the last report."""
        if self._agent.frames > self._reporter.frames:
            metrics = self.pipeline.take_metrics() | self.engine.take_metrics()
            team = self._agent.role_team
            for prefix, member in zip(
                map(team.prefix, team.members) if team else [""], self._members, strict=True
            ):
                metrics |= {prefix + name: value for name, value in member.extensions.metrics().items()}
            moving = [*self._optimization.rates.moving, *self._moving]
            metrics |= {f"schedule/{schedule.name}": schedule.number for schedule in moving}
            self._reporter.seconds.update(self.pipeline.source.take_timings())
            self._reporter.report(metrics, self._agent.frames, self.engine.updates)

    def finish(self) -> None:
        """Note what is about to be released, for a checkpoint that is saved after the fit."""
        settings, trainer = self.pipeline.settings, self._trainer
        # The data module has spoken already if warm-up is longer than the run.
        if self._has_stepped and not (self.engine.updates or trainer.fast_dev_run or settings.is_all_warm_up):
            rank_zero_warn(
                f"The run ended at frame {self.pipeline.frames:,} before any update, so nothing was learnt. "
                "Make it longer, or lower learning_starts."
            )
        self._final, self._final_optimization = self._transient_state(), self._optimization.state_dict()

    def _transient_state(self) -> dict[str, Any]:
        return {"random": global_state(self._device), "source": self.pipeline.source_state()}

    def state_dict(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What all ranks have in common, and this rank's own state."""
        if self._in_cycle:
            raise CheckpointError("No checkpoint was saved, since a cycle was left half done.")
        shared = {"engine": self.engine.state_dict(), "elapsed": self._reporter.elapsed}
        shared["optimization"] = self._final_optimization if self._final else self._optimization.state_dict()
        return shared, self.pipeline.state_dict() | (self._final or self._transient_state())

    def scaler_state(self) -> dict[str, Any]:
        """The checkpoint entry of the float16 loss scale, if there is one."""
        plugin = type(self._trainer.precision_plugin).__qualname__
        return {plugin: self._scale.state_dict()} if self._scale else {}


def saved_rows(saved: dict[str, Any] | None) -> int:
    """How many rows of replay a checkpoint's `run` entry holds."""
    buffers = [rank["buffer"] for rank in saved["ranks"]] if saved else []
    return sum(int((buffer["head"] - buffer["tail"]).sum()) for buffer in buffers if buffer)
