"""One rank's path for data: source, then postproc, then buffer, then minibatches."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch

from lightning_rl.buffers.base import Buffer
from lightning_rl.buffers.dataset import MixedBuffer
from lightning_rl.buffers.decoding import DecodingBuffer
from lightning_rl.collect.collector import Collector
from lightning_rl.collect.episodes import EpisodeStatistics, OpenEpisodes, column_names
from lightning_rl.collect.groups import GroupCollector
from lightning_rl.collect.source import Budget, Chunk, Request, Source
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import GROUP, METRICS, REWARD, UPDATES, VALID, Fields
from lightning_rl.core.ragged import Ragged
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.datasets.pieces import Selection
from lightning_rl.envs.calls import Call
from lightning_rl.envs.checks import ObservationCheck, check_chunk
from lightning_rl.envs.faults import EnvWarnings, Fault, InfoNames
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.missing import AwaitedNames
from lightning_rl.errors import ConfigError
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.filling import Filling
from lightning_rl.pipeline.view import Intake
from lightning_rl.postproc.nstep import NStep


class Pipeline:
    """Is the only way into the buffer, and counts the frames and the updates that they pay for.

    Attributes:
        frames: Real env transitions so far, over all ranks.
        has_users_code: Whether the source, the buffer or a step of the postproc is the user's.
        may_be_real: Whether the env has turned out to exist only once. A resume then takes no old action.
    """

    may_be_real = False

    def __init__(
        self,
        settings: DataConfig,
        ranks: Ranks,
        source: Source,
        intake: Intake,
        buffer: Buffer,
        dataset: Selection | None,
        layout: Layout,
        env_warnings: EnvWarnings,
        *,
        is_warm: bool,
        is_compiled: bool,
    ) -> None:
        self._ragged, self._is_compiled = Ragged(layout.spec), is_compiled
        self._observations, self._env_warnings = ObservationCheck(layout.spec, layout.floats), env_warnings
        self._awaited = AwaitedNames(layout.info_names(), settings.total_frames, ranks)
        self._filling = Filling(dataset, buffer, settings, layout, intake, ranks)
        self.settings, self.ranks = settings, ranks
        self.source, self.chain, self.curriculum, self.buffer = (
            source,
            intake.chain,
            intake.curriculum,
            buffer,
        )
        self.has_users_code = (
            settings.has_source or settings.has_buffer or any(c.users for c in self.chain.parts)
        )
        self._origin = "The source" if settings.has_source else "The env"
        collected, apart = (
            (buffer.replay, buffer.dataset) if isinstance(buffer, MixedBuffer) else (buffer, None)
        )
        self._decoding = apart if isinstance(apart, DecodingBuffer) else None
        self._buffer_class = ("custom " if settings.has_buffer else "") + type(collected).__name__
        self.seed = settings.seed
        self.budget = Budget(
            settings.total_frames,
            0 if is_warm else settings.learning_starts,
            settings.frames_per_cycle // settings.num_envs,
            settings.num_envs * ranks.size,
        )
        self.frames = 0
        self._filled = 0  # Frames that have entered the buffers, which a resume may have lost.
        self._credit = 0.0  # The fraction of an update that is paid for and not yet made.
        self._open = OpenEpisodes(settings.num_envs, settings.info_keys, settings.info_metrics)
        self._statistics = EpisodeStatistics(
            column_names(settings.info_keys, settings.info_metrics), ranks.group
        )
        # An asynchronous run's saved chunks may hold metrics that it no longer asks for.
        self._has_metrics = bool(settings.info_metrics or settings.asynchronous)
        self._ended: list[np.ndarray] = []

    @property
    def finished(self) -> bool:
        """Whether the budget of frames is spent."""
        return self.frames >= self.budget.total

    def collect(self) -> Chunk | None:
        """The source's next chunk; none if the run is offline."""
        request = Request(*self.budget.plan(self.frames), self.frames, self.budget)
        try:
            return cast(Chunk | None, self.source.next(request))
        except Fault as fault:
            raise self._placed(fault) from fault.__cause__

    def _placed(self, fault: Fault, origin: str = "") -> Fault:
        fault.origin, num_envs = origin or self._origin, self.settings.num_envs
        return fault.in_run(self.frames, self.ranks.rank * num_envs, num_envs)

    def admit(self, chunk: Chunk | None) -> int:
        """Take in a cycle's chunk, and return how many updates it pays for on every rank."""
        if chunk is None:
            new = self.budget.plan(self.frames)[0] * self.settings.num_envs
        else:
            for warning in chunk.env_warnings:
                if not isinstance(warning, InfoNames):
                    raise self._placed(warning)
                self._env_warnings.tell(warning)
                self._awaited.given |= warning.names
            if chunk.lost is not None:
                self._cut(chunk.lost)
            if (ended := self._open.advance(chunk.fields)) is not None:
                self._ended.append(ended)
            fields = chunk.fields
            if self._has_metrics:
                fields = {key: value for key, value in fields.items() if key[:2] != METRICS}
            if self.settings.group_size:
                most = max(self.ranks.exchange(int(fields[VALID].sum()))[0])
                fields[UPDATES] = torch.full_like(fields[GROUP], self.settings.rollout_updates(most))
            new = self._ingest(fields, self._origin, self.buffer)
        news, sizes = self.ranks.exchange(new, len(self.buffer))
        self.frames += sum(news)
        self._filled += sum(news)
        if chunk:
            self._awaited.advance(sum(news))
        if self.curriculum and chunk:
            self.curriculum.advance(chunk.fields, self.frames - sum(news), self.frames, self.ranks)
        if self.settings.group_size:
            return self.settings.rollout_updates(max(sizes))
        paid = min(sum(news), self._filled - self.settings.learning_starts)
        if paid <= 0 or not all(sizes):
            return 0
        self._credit += paid / self.ranks.size * self.settings.update_ratio
        updates = math.floor(self._credit + 1e-9)
        self._credit -= updates
        return updates

    def _ingest(self, fields: Fields, origin: str, buffer: Buffer) -> int:
        """The only place where the postproc runs and transitions enter the buffer. Counts them."""
        new = int(fields[VALID].sum()) if VALID in fields else fields[REWARD].numel()

        def check(fields: Fields, origin: str, *, observations: bool = False) -> None:
            try:
                check_chunk(fields)
                for warning in self._observations(fields) if observations else ():
                    self._env_warnings.tell(self._placed(warning, origin))
            except Fault as fault:
                raise self._placed(fault, origin) from None

        check(fields, origin, observations=origin == self._origin)
        with torch.no_grad():
            rewards = fields[REWARD].clone() if self.settings.hindsight else None
            fields = self.chain(fields, check)
            if rewards is not None and not torch.equal(rewards.to(fields[REWARD].device), fields[REWARD]):
                raise ConfigError(
                    "hindsight takes rewards from the env's compute_reward, so postproc must not change the "
                    "others. Change them in the env, and in that method."
                )
            buffer.write(fields)
        return new

    def _cut(self, lost: np.ndarray) -> None:
        self.chain.cut(torch.from_numpy(lost))
        self.buffer.cut(self.chain.buffer_envs(lost))
        self._open.drop(lost)

    def _seeds(self) -> list[int]:
        first, count = self.ranks.rank * self.settings.num_envs, self.settings.num_envs
        return [derive(self.seed, "env", self.frames, env) for env in range(first, first + count)]

    def restart(self) -> None:
        """Truncate the open episodes and begin new ones, after an evaluation in the same envs."""
        assert isinstance(self.source, Collector)
        self._cut(np.ones(self.settings.num_envs, bool))
        self.source.restart(self._seeds())

    def call(self, call: Call) -> list[Any]:
        """Each env's result. The call is kept for envs that take their place."""
        results = self.source.call(call)
        self.source.calls.add(call)
        return results

    def minibatches(self, count: int, device: torch.device) -> Iterator[Fields]:
        """`count` minibatches on the learner's device."""
        drawn = self.buffer.minibatches(self.settings.batch_size, count, device)
        return (
            (self._ragged.fit(rows, rounded=self._is_compiled) for rows in drawn) if self._ragged else drawn
        )

    def take_metrics(self) -> dict[str, float]:
        """Episode statistics over all ranks since the last call."""
        if self._ended:
            self._statistics.update(np.concatenate(self._ended))
            self._ended = []
        own = self._statistics.take() | self.source.metrics()
        metrics = {f"train/{name}": float(value) for name, value in own.items()}
        return metrics | (self.curriculum.metrics() if self.curriculum else {})

    def source_state(self) -> StateDict:
        """The source's state, and the arrangement of processes that can use it."""
        arrangement = None if self.may_be_real else self.settings.arrangement
        state = {"arrangement": arrangement, "state": self.source.state_dict()}
        return state | {"calls": self.source.calls.state_dict()}

    def state_dict(self) -> StateDict:
        """All but `source_state`."""
        keep = self.settings.save_buffer and not self.settings.passes  # A rollout ends with its cycle.
        decoded = {} if self._decoding is None else {"decoded": self._decoding.taken}
        return decoded | {
            "num_envs": self.settings.num_envs,
            "filled": self._filled,
            "dataset": self._filling.fingerprint,
            "credit": self._credit,
            "open_episodes": self._open.totals,
            "open_metrics": self._open.metrics.state_dict(),
            "ended_episodes": self._ended,
            "info_waited": self._awaited.waited,
            "postproc": self.chain.state_dict(),
            "sampler": self.buffer.rng.bit_generator.state,
            "buffer": self.buffer.state_dict() if keep else None,
            "buffer_class": self._buffer_class if keep else None,
            "curriculum": self.curriculum.state_dict() if self.curriculum and self.ranks.rank == 0 else None,
        }

    def start(self, frames: int, saved: Sequence[StateDict] | None) -> bool:
        """Start at `frames`, from every rank's saved state if there is any.

        Returns whether this rank goes on from its own state, as it can if the numbers of ranks and
        envs are unchanged.
        """
        self.frames = frames
        if isinstance(self.source, GroupCollector):  # Without the count, go on from the most that it can be.
            before = saved[0]["source"]["state"] if saved else {}
            self.source.groups = before.get("groups", frames // self.settings.group_size)
        for name, waited in (saved[0]["info_waited"] if saved else {}).items():
            if name in self._awaited.waited:
                self._awaited.waited[name] = waited
            if waited is None:
                self._env_warnings.info_names.add(name)
        if self.curriculum and saved and saved[0]["curriculum"]:
            self.curriculum.load_state_dict(saved[0]["curriculum"])
        if saved and saved[0]["buffer"]:
            if (kind := saved[0]["buffer_class"]) != self._buffer_class:
                raise ConfigError(
                    f"buffer: the checkpoint's replay is that of a {kind}, and this run has a "
                    f"{self._buffer_class}. Keep it, or go on from a file without replay, such as "
                    "best.ckpt."
                )
            self._filling.adopt(saved)
        elif len(self.buffer) and not self.settings.passes:
            raise ConfigError(
                f"buffer: this {type(self.buffer).__name__} holds rows already, which a new run would learn "
                "from. Give a new one or its class. To start from old rows, give them as dataset."
            )
        try:
            return self._start(saved)
        except Fault as fault:
            raise (fault if fault.place else self._placed(fault)) from fault.__cause__

    def _start(self, saved: Sequence[StateDict] | None) -> bool:
        ranks, num_envs, seeds = self.ranks, self.settings.num_envs, self._seeds()
        if saved and (calls := saved[ranks.rank % len(saved)]["source"]["calls"]):
            if self.settings.env_replay_limit:
                self.source.calls.load_state_dict(calls)
            else:
                names = ", ".join(dict.fromkeys(name for _, name, *_ in calls))
                warnings.warn(
                    f"With env_replay_limit=0, the calls of call_envs ({names}) are not repeated. Make those "
                    "that the env still needs in on_train_start.",
                    stacklevel=1,
                )
        self._filled += self._filling.run(self._ingest, saved[0] if saved else None)
        exact = bool(saved and (len(saved), saved[0]["num_envs"]) == (ranks.size, num_envs))
        if saved and exact:
            self._resume(saved[ranks.rank], seeds)
        else:
            self.source.start(seeds)
            if saved:
                self._redistribute(saved)
        if saved and saved[0]["buffer"]:
            self._filled, self._credit = saved[0]["filled"], saved[0]["credit"]
        return exact

    def _resume(self, own: StateDict, seeds: Sequence[int]) -> None:
        self.chain.load_state_dict(own["postproc"])
        if own["sampler"]:
            self.buffer.rng.bit_generator.state = own["sampler"]
        if self._decoding is not None:
            self._decoding.taken = own.get("decoded", self._decoding.taken)
        self._credit = own["credit"]
        self._open.totals, self._ended = own["open_episodes"], own["ended_episodes"]
        self._open.metrics.load_state_dict(own["open_metrics"])
        if own["buffer"]:
            self.buffer.load_state_dict(own["buffer"])
        if own["source"]["arrangement"] == self.settings.arrangement:
            lost = self.source.restore(own["source"]["state"], seeds)
        else:
            self.source.start(seeds)
            self._cut(np.ones(len(seeds), bool))
            lost = len(seeds) if own["source"]["state"] else 0  # An offline run had no episodes.
        lost = sum(self.ranks.exchange(lost)[0])
        if lost and self.ranks.rank == 0:
            warnings.warn(
                f"{lost} of {self.budget.envs} envs could not be restored in mid-episode. They start "
                "new episodes, the cut counts as a truncation, and the resume is not exact.",
                stacklevel=1,
            )

    def _redistribute(self, saved: Sequence[StateDict]) -> None:
        if saved[0]["buffer"]:
            waiting = [_waiting(own["postproc"]) if self.chain.keeps_layout else {} for own in saved]
            self.buffer.redistribute([own["buffer"] for own in saved], waiting, self.ranks)
        if self.ranks.rank == 0:
            warnings.warn(
                f"The checkpoint is of {len(saved)} ranks x {saved[0]['num_envs']} envs, and this run "
                f"has {self.ranks.size} x {self.settings.num_envs}. Weights, optimizers, statistics "
                "and any saved replay carry over. Open episodes are truncated, and random streams "
                "and the state of wrappers and postproc steps start anew, so the resume is not exact.",
                stacklevel=1,
            )


def _waiting(postproc: StateDict) -> Fields:
    """The rows that wait for their n-step sums in a saved postproc."""
    if not (state := postproc.get("NStep.0")) or not state["pending"]:
        return {}
    step = NStep(state["n"], state["gamma"])
    step.load_state_dict(state)
    return step.drain()
