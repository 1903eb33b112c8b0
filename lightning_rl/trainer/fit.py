"""One call of `Trainer.fit`, in the order in which Lightning reaches its parts."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_rl.checkpoint import changes
from lightning_rl.checkpoint.format import SECTION, pack, unpack
from lightning_rl.compiler.graph import require_compiler
from lightning_rl.core import credentials
from lightning_rl.core.aliases import Checkpoint, StateDict
from lightning_rl.core.memory import reuse_freed_blocks
from lightning_rl.core.seeds import derive, global_state, restore_globals, seed_globals
from lightning_rl.errors import CheckpointError, ConfigError
from lightning_rl.pipeline.resuming import reconcile
from lightning_rl.schedules import Scheduled
from lightning_rl.trainer import adjustments, advice, private_lightning, refusals, sessions
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.cycle import Cycles
from lightning_rl.trainer.data import DataInternals
from lightning_rl.trainer.monitor import Monitor
from lightning_rl.trainer.optimization import Optimization
from lightning_rl.trainer.reporting import Reporter
from lightning_rl.trainer.signals import Signals
from lightning_rl.trainer.stored_features import plan_features
from lightning_rl.trainer.unwatched import Unwatched
from lightning_rl.update.microbatches import Microbatches
from lightning_rl.update.scaling import LossScale
from lightning_rl.update.sharded import ShardedBackend
from lightning_rl.update.step import UpdateContext

# `annotate` takes a rollout in pieces that stay in the CPU's cache. Smaller ones would gain nothing.
_FEWEST_ROWS = 2048


class Fit:
    """Joins an agent, its data and a Trainer. It is made once the data knows its settings.

    Attributes:
        session: This process's part of the run, from `on_fit_start` on.
        optimization: The optimizers, once they are configured.
        has_started: Whether training has begun.
    """

    session: sessions.Session | None = None
    optimization: Optimization
    has_started = False

    def __init__(self, agent: AgentInternals, data: DataInternals) -> None:
        self._agent, self._data = agent, data
        self._trainer: Any = agent.module.trainer
        trainer, undo = self._trainer, data.resources
        if agent.compiled:
            require_compiler(trainer.strategy.root_device.type)
        agent.assign(frames=0)
        agent.came_built = agent.agent.spec is not None
        adjustments.adapt(trainer, undo, validate=data.evaluates("val"))
        self._epochs = adjustments.Epochs(trainer, data.settings, undo)
        loop, replacing = trainer.fit_loop, private_lightning.replacing
        undo.enter_context(replacing(trainer.strategy, "setup_optimizers", self._set_up_optimizers))
        setup = advice.placing_weights(agent, data)(trainer.strategy.setup)
        undo.enter_context(replacing(trainer.strategy, "setup", setup))
        undo.enter_context(replacing(loop, "on_run_start", functools.partial(self._begin, loop.on_run_start)))
        undo.enter_context(replacing(loop.epoch_loop, "update_lr_schedulers", self._schedule))
        self._checkpoint: Checkpoint | None = None
        self._saved: StateDict | None = None
        self._final: StateDict | None = None
        self._has_stepped = self._in_cycle = False

    # Before training.

    def resume(self, checkpoint: Checkpoint) -> None:
        """Keep a checkpoint's state for `start`, fitted to this run's arguments."""
        section, agent = checkpoint[SECTION], self._agent
        self._checkpoint, self._saved = checkpoint, unpack(section.get("run"))
        if self._saved:
            before = section["data"] | {"init_args": section["data"]["init_args"] | section["resolved"]}
            changed = changes.between(before, self._data.all_settings(), "data")
            if section["precision"] != self._trainer.precision:
                changed["precision"] = section["precision"], self._trainer.precision
            reconcile(self._saved, agent.all_needs().n_step, agent.agent.gamma, changed)
        checkpoint["callbacks"] = unpack(checkpoint.get("callbacks"))
        # From a weights-only file, training goes on with new optimizers.
        checkpoint.setdefault("optimizer_states", [])
        checkpoint.setdefault("lr_schedulers", [])

    def _set_up_optimizers(self, trainer: Any) -> None:
        self._seek(0)  # An earlier fit or a checkpoint has moved the schedules on.
        private_lightning.set_up_optimizers(trainer, self._data.most_updates(self._epochs.most_steps()))
        refusals.check_averaging(trainer)
        self.optimization = Optimization(self._agent)

    def _seek(self, frames: int) -> None:
        agent = self._agent
        for schedule in (*agent.agent.own_modules(), *agent.optimizer_config.by_part.values()):
            if isinstance(schedule, Scheduled):
                schedule.seek(frames, self._data.settings.total_frames)

    def on_fit_start(self) -> None:
        """Take over the run's files, and fit a checkpoint's optimizer states to the optimizers."""
        agent, data, trainer, frames = self._agent, self._data, self._trainer, self._agent.agent.frames
        refusals.check_unused(trainer)
        if not trainer.ckpt_path:  # A run that is under way has its networks, and may go on.
            refusals.check_ignored(agent, data)
        if data.inputs.has_spaces:  # An env takes numbers, whatever a table had before it.
            agent.assign(spec=dataclasses.replace(agent.spec, text_columns={}))
        self._epochs.release_averaging()
        adjustments.expect_eval_mode(agent.module, data.resources)
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint:  # First, since a folder of shards is still being read, and may be set aside.
            if agent.group and checkpoint["optimizer_states"]:
                agent.group.check_resume(checkpoint[SECTION]["agent"]["settings"])
            self.optimization.align(checkpoint, self._saved and self._saved["optimization"])
            self._epochs.estimate(checkpoint["epoch"] + 1, frames)  # Lightning refuses any lower.
            self._seek(frames)  # A finished run never starts.
        parent = checkpoint[SECTION]["session"] if checkpoint else None
        # Weights alone do not replace the whole run of the same frame.
        sessions.lock_checkpoints(trainer, data.resources, parent, frames if self._saved else frames - 1)
        given = credentials.hide({"model": agent.agent.arguments, "data": data.arguments})
        if variables := ", ".join(credentials.variables(given)):
            rank_zero_info(f"Credentials are not stored. To resume or test from a file, set {variables}.")
        self.session = sessions.Session(trainer, parent, frames)

    def _begin(self, lightnings_start: Callable[[], None]) -> None:
        # The callbacks' `on_train_start` comes before ours, and may call the envs.
        self._data.start_early = self.start
        try:
            lightnings_start()
        finally:
            self._data.start_early = None

    def start(self) -> None:
        """Open the pipeline, and put it, the optimizers and the generators where any checkpoint left them."""
        if self.has_started:
            return
        assert self.session
        agent, trainer, saved, frames = self._agent, self._trainer, self._saved, self._agent.agent.frames
        reuse_freed_blocks()
        settings = self._data.settings
        for member in agent.members.values():
            member.microbatch_size = settings.microbatch_size or max(settings.batch_size, _FEWEST_ROWS)
        plan_features(agent, settings, saved, has_all_images=self._data.inputs.images is None)
        self._pipeline = pipeline = self._data.open(agent, saved)
        self._signals, self._unwatched = Signals(trainer, self.session), Unwatched(trainer)
        context, device, rank = self._update_context(), agent.module.device, pipeline.ranks.rank
        with advice.placing_weights(agent, self._data):
            self.optimization.start(context, saved and saved["optimization"])
        self._monitor = Monitor(agent, pipeline, self._data.all_settings())
        self.session.describe(self._monitor.facts)
        is_exact = pipeline.start(frames, saved["ranks"] if saved else None)
        profiler = None if type(trainer.profiler) is PassThroughProfiler else trainer.profiler
        self._cycles = Cycles(agent, pipeline, self.optimization, context.autocast, profiler)
        seed_globals(derive(pipeline.seed, "training", frames, rank))
        if saved:
            self.optimization.engine.load_state_dict(saved["engine"])
            if is_exact and saved["ranks"][rank]["random"]:
                restore_globals(saved["ranks"][rank]["random"], device)
        self._reporter = Reporter(trainer, frames, self._updates, saved["elapsed"] if saved else 0.0)
        self._saved, self.has_started = None, True
        self._epochs.estimate(trainer.current_epoch, frames)
        trainer.should_stop |= pipeline.finished

    def _update_context(self) -> UpdateContext:
        agent, plugin, device = self._agent, self._trainer.precision_plugin, self._agent.module.device
        scaler = getattr(plugin, "scaler", None)
        self._scale = LossScale(scaler, device) if scaler and scaler.is_enabled() else None
        backend = copy.copy(agent.gradient_backend)  # The agent's own must not hold the Trainer.
        if agent.sharding:
            backend = ShardedBackend(agent.sharding.root, agent.module)
        backend.trainer, backend.ranks = self._trainer, self._pipeline.ranks
        refusals.check_backend(backend, scales=self._scale is not None)
        # Lightning runs the whole step under autocast. Envs, backward and optimizers should not be.
        is_mixed = self._trainer.precision in ("16-mixed", "bf16-mixed", "bf16-true")
        off = functools.partial(torch.autocast, device.type, enabled=False)
        self._full_precision = off if is_mixed else contextlib.nullcontext
        autocast = plugin.forward_context if is_mixed else contextlib.nullcontext
        context = UpdateContext(agent.prepare, autocast, agent.agent.max_grad_norm, backend, self._scale)
        settings, window = self._data.settings, agent.needs.sequences
        if (size := settings.microbatch_size) and size < settings.batch_size:
            context.microbatches = Microbatches(size // window.length if window else size, {})
        return context

    @property
    def _updates(self) -> int:
        return self.optimization.engine.updates

    # Training.

    def step(self) -> None:
        """Run the batch that Lightning has begun, and those after it that nothing watches."""
        self._unwatched.begin()
        try:
            goes_on = self._batch(catch_up=True)
            # Looking for changes takes a tenth of a small update, and only the user's code makes any.
            may_change = self.optimization.has_users_code or self._pipeline.has_users_code
            while goes_on and self._unwatched.go_on():
                goes_on = self._batch(catch_up=may_change)
        except (RuntimeError, MemoryError) as error:
            advice.explain(error, self._agent, self._data, is_running=True)
            raise

    def _batch(self, *, catch_up: bool) -> bool:
        """Run a batch's cycles, and log if that is due. Returns whether Lightning has nothing to act on."""
        pipeline, trainer, optimization = self._pipeline, self._trainer, self.optimization
        optimization.schedulers.after_epoch(optimization.engine.updates)  # If a resume has skipped it.
        before, self._in_cycle, self._has_stepped = pipeline.frames, True, True
        with self._full_precision():
            if catch_up:
                optimization.catch_up()
            for _ in range(pipeline.settings.cycles_per_step):
                if not pipeline.finished:
                    self._cycles.run()
        self._in_cycle = False
        private_lightning.count_step(trainer)
        # Whole episodes may take many batches' worth of frames, and frames decide how long an epoch is.
        usual = pipeline.settings.frames_per_step(pipeline.ranks.size)
        more = pipeline.frames // usual - before // usual - 1
        skipped = private_lightning.skip_batches(trainer, more) if more > 0 else 0
        optimization.schedulers.after_batches(1 + skipped)
        private_lightning.set_logger_step(trainer, pipeline.frames)
        interval = pipeline.settings.frames_per_log
        due = pipeline.frames // interval > before // interval
        trainer.log_every_n_steps = int(due)  # What users log with `self.log` goes out with ours.
        # Lightning validates before a stop that was asked for, but not before its own limit.
        trainer.should_stop |= pipeline.finished or trainer.global_step == trainer.max_steps
        if due:
            self._report()
        if pipeline.frames >= self._monitor.next_check:
            self._monitor.check(pipeline.frames)
        return not (due or trainer.should_stop or self._signals.received or optimization.is_busy)

    def after_step(self) -> None:
        """Agree over ranks on whether to stop, now that the callbacks have had their say."""
        if not self._has_stepped:
            raise ConfigError(
                "training_step collects and learns, so an override must call super().training_step(). "
                "To change what is learnt, override a loss or objectives."
            )
        private_lightning.run_timed_checkpoints(self._trainer)
        stops, signals = self._pipeline.ranks.exchange(self._trainer.should_stop, self._signals.received)
        self._trainer.should_stop = any(stops)
        # A resume from an epoch's last batch would leave out its validation, so `end_epoch` acts instead.
        if any(signals) and not (any(stops) or private_lightning.ends_epoch(self._trainer)):
            self._signals.act(max(signals), self._pipeline.frames)

    def _report(self) -> None:
        """Log what has happened since the last report."""
        agent, pipeline, optimization = self._agent, self._pipeline, self.optimization
        if pipeline.frames > self._reporter.frames:
            metrics = pipeline.take_metrics() | optimization.engine.take_metrics()
            metrics = self._monitor.with_statistics(metrics, pipeline.frames, is_last=pipeline.finished)
            for name, member in agent.members.items():
                prefix = agent.group.prefix(name) if agent.group else ""
                metrics |= {prefix + key: value for key, value in member.agent.extensions.metrics().items()}
            for schedule in (*optimization.rates.moving, *self._cycles.moving):
                metrics[f"schedule/{schedule.name}"] = schedule.number
            seconds, self._cycles.seconds = self._cycles.seconds, dict.fromkeys(self._cycles.seconds, 0.0)
            seconds |= pipeline.source.take_timings()
            self._reporter.report(metrics, seconds, pipeline.frames, self._updates)

    def end_epoch(self) -> None:
        """Log, tell Lightning how many epochs are left, and act on a signal."""
        self._report()
        self._epochs.estimate(self._trainer.current_epoch + 1, self._pipeline.frames)
        if number := max(self._pipeline.ranks.exchange(self._signals.received)[0]):
            # Checkpoint callbacks come after this hook, and one may have a new best to save.
            private_lightning.call_callbacks(self._trainer, "on_train_epoch_end", monitoring_callbacks=True)
            self._signals.act(number, self._pipeline.frames)

    def _schedule(self, interval: str, update_plateau_schedulers: bool) -> None:
        # Of Lightning's moments for schedulers, this one follows validation and the epoch's hooks.
        if interval == "epoch" and update_plateau_schedulers and self.has_started:
            self.optimization.schedulers.after_epoch(self._updates)

    def finish(self) -> None:
        """Note what is about to be released, for a checkpoint that is saved after the fit."""
        assert self.session
        pipeline = self._pipeline
        # The data module has spoken already if warm-up is longer than the run.
        is_explained = self._trainer.fast_dev_run or pipeline.settings.is_all_warm_up
        if self._has_stepped and not (self._updates or is_explained):
            rank_zero_warn(
                f"The run ended at frame {pipeline.frames:,} before any update, so nothing was learnt. "
                "Make it longer, or lower learning_starts."
            )
        if self._agent.sharding:
            self._agent.sharding.copies.refresh()
        self._final = self._passing_state()
        self.session.finish(pipeline.frames)

    # Saving.

    def _passing_state(self) -> StateDict:
        own = {"random": global_state(self._agent.module.device), "source": self._pipeline.source_state()}
        return {"own": own, "optimization": self.optimization.state_dict()}

    def save(self, checkpoint: Checkpoint) -> None:
        """Add all that a resume needs beside weights and optimizers. Every rank must call this."""
        if self._in_cycle:
            raise CheckpointError("No checkpoint was saved, since a cycle was left half done.")
        passing, pipeline = self._final or self._passing_state(), self._pipeline
        shared = {"engine": self.optimization.engine.state_dict(), "elapsed": self._reporter.elapsed}
        shared["optimization"] = passing["optimization"]
        ranks = pipeline.ranks.gather(pack(pipeline.state_dict() | passing["own"]))
        checkpoint[SECTION]["run"] = pack(shared) | {"ranks": ranks}
        if self._scale:
            checkpoint[type(self._trainer.precision_plugin).__qualname__] = self._scale.state_dict()
