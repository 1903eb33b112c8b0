"""One cycle, from top to bottom: collect a chunk, store it, and run the updates that it pays for."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from lightning.pytorch.profilers import Profiler

from lightning_rl.extension import Cycle, Extension
from lightning_rl.networks.modes import running_statistics
from lightning_rl.pipeline.pipeline import Pipeline
from lightning_rl.schedules import Scheduled
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.optimization import Optimization

_UNPROFILED = contextlib.nullcontext()


class Cycles:
    """Runs an agent's cycles on a pipeline that has been started.

    Args:
        agent: Is on its device.
        pipeline: Its data.
        optimization: Its optimizers, with the engine that updates.
        autocast: The context in which networks run while they learn.
        profiler: The user's, if any.

    Attributes:
        seconds: Those spent on `collect` and on `update`, until the caller clears them.
        moving: The agent's schedules that are not constant.
    """

    def __init__(
        self,
        agent: AgentInternals,
        pipeline: Pipeline,
        optimization: Optimization,
        autocast: Callable[[], AbstractContextManager[object]],
        profiler: Profiler | None,
    ) -> None:
        self._pipeline, self._optimization, self._device = pipeline, optimization, agent.module.device
        self._autocast, self._profiler = autocast, profiler
        self._copies = agent.sharding.copies if agent.sharding else None
        self._agents = [member.agent for member in agent.members.values()]
        self._at_end = list(self._extensions("on_cycle_end"))
        schedules = [module for module in agent.agent.own_modules() if isinstance(module, Scheduled)]
        self.moving = [schedule for schedule in schedules if schedule.function]
        layers = agent.agent.own_modules() if pipeline.ranks.size > 1 else ()
        self._statistics = [(layer, buffers) for layer in layers if (buffers := running_statistics(layer))]
        self.seconds = {"collect": 0.0, "update": 0.0}

        self._commit_normalizers()  # They have seen any dataset.
        for extension in self._extensions("on_fit_start"):
            extension.on_fit_start()
        for schedule in schedules:
            schedule.seek(pipeline.frames, pipeline.budget.total)
        optimization.rates.seek(pipeline.frames, pipeline.budget.total)

    def run(self) -> None:
        """Run one cycle."""
        pipeline, optimization, engine = self._pipeline, self._optimization, self._optimization.engine
        start, frames_before, updates_before = time.perf_counter(), pipeline.frames, engine.updates
        copies = self._copies

        # The source gives a chunk, which passes the postproc and enters the buffer.
        with self._profile("collect"):
            if copies:
                copies.refresh()
            chunk = pipeline.collect()
            with self._autocast():
                updates = pipeline.admit(chunk)
        collected, frames, total = time.perf_counter(), pipeline.frames, pipeline.budget.total

        with self._profile("update"):
            # Each minibatch goes through the objectives that are due, and then the targets move.
            is_busy = optimization.is_busy
            if copies and updates:
                copies.release()
            for minibatch in pipeline.minibatches(updates, self._device):
                pipeline.buffer.prioritize(engine.update(minibatch))
                if is_busy:
                    optimization.after_update()
                if engine.halted:
                    break
            for agent in self._agents:
                vars(agent)["frames"] = frames
            engine.finish_cycle(frames)

            # Statistics move only now, so that a chunk is acted on and learnt from under the same ones.
            self._commit_normalizers()
            self._average_statistics()
            if copies and updates:
                copies.gather()

            # Schedules take their values for the next cycle.
            for schedule in self.moving:
                schedule.seek(frames, total)
            if optimization.rates.moving and not pipeline.finished:
                optimization.rates.seek(frames, total)
                optimization.refresh()

            # Extensions have the last word, and may change anything.
            if self._at_end:
                left = int(max(total - frames, 0) / pipeline.ranks.size * pipeline.settings.update_ratio)
                cycle = Cycle(
                    frames, frames - frames_before, engine.updates, engine.updates - updates_before, left
                )
                with torch.no_grad():
                    for extension in self._at_end:
                        extension.on_cycle_end(cycle)
                optimization.catch_up()
        self.seconds["collect"] += collected - start
        self.seconds["update"] += time.perf_counter() - collected

    def _profile(self, name: str) -> AbstractContextManager[object]:
        return self._profiler.profile(f"[RLModule]{name}") if self._profiler else _UNPROFILED

    def _extensions(self, hook: str) -> Iterator[Extension]:
        return (extension for agent in self._agents for extension in agent.extensions.having(hook))

    def _commit_normalizers(self) -> None:
        for agent in self._agents:
            agent.policy.normalizer.commit(self._pipeline.ranks)

    def _average_statistics(self) -> None:
        # A layer in eval mode has not moved, and the mean of equal numbers may round.
        if buffers := [buffer for layer, own in self._statistics if layer.training for buffer in own]:
            for buffer, mean in zip(buffers, self._pipeline.ranks.average(buffers), strict=True):
                buffer.copy_(mean)
