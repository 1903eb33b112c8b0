"""The data module's numbers, once the agent has filled in those that the user left unset."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from lightning_rl.core import names
from lightning_rl.envs.infos import check_metrics
from lightning_rl.errors import ConfigError, check_int, check_range
from lightning_rl.needs import Needs

EPOCHS = 20
_LOGS_PER_EPOCH = 10
_OFFLINE_CYCLE = 50
_GROUPS = 2
_ROLLOUT = {"frames_per_cycle": 2048, "batch_size": 64, "passes": 10}
_REPLAY = {
    "frames_per_cycle": 1,
    "batch_size": 256,
    "learning_starts": 100,
    "updates_per_frame": 1.0,
    "buffer_size": 1_000_000,
}
_REPLAY_ONLY = (
    "learning_starts",
    "updates_per_frame",
    "buffer_size",
    "buffer_dir",
    "compact_images",
    "priority_alpha",
    "hindsight",
    "dataset_share",
    "offline",
)
#: The arguments that shape our own replay buffer, and their values if unset.
_FOR_OUR_BUFFER = {
    "buffer_size": None,
    "buffer_dir": None,
    "buffer_device": "auto",
    "compact_images": False,
    "priority_alpha": None,
    "priority_beta": 0.4,
    "hindsight": 0,
    "dataset_share": None,
    "dataset_workers": None,
}
_MAY_BE_ZERO = (
    "learning_starts",
    "workers",
    "worker_restarts",
    "env_replay_limit",
    "val_episodes",
    "test_episodes",
    "seed",
)


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """`RLDataModule` documents each field. Until `resolve`, some may be None."""

    total_frames: int
    num_envs: int
    group_size: int
    frames_per_cycle: int
    cycles_per_step: int
    batch_size: int
    microbatch_size: int
    passes: int
    updates_per_frame: float
    learning_starts: int
    buffer_size: int
    buffer_dir: str | None
    buffer_device: str
    compact_images: bool
    save_buffer: bool
    priority_alpha: float
    priority_beta: float
    hindsight: float
    offline: bool
    dataset_share: float | None
    dataset_workers: int
    info_keys: tuple[str, ...]
    info_metrics: dict[str, str]
    workers: int
    asynchronous: bool
    max_lag: int
    worker_timeout: float
    worker_restarts: int
    acting_device: str
    env_replay_limit: int
    frames_per_epoch: int
    frames_per_log: int
    val_episodes: int
    test_episodes: int
    best_of: int
    eval_max_steps: int
    seed: int
    has_source: bool
    has_buffer: bool

    @classmethod
    def given(cls, arguments: Mapping[str, Any]) -> "DataConfig":
        """Check each of the user's arguments by itself."""
        has = {f"has_{part}": arguments[part] is not None for part in ("source", "buffer")}
        arguments = {**arguments, **has}
        for name, unset in _FOR_OUR_BUFFER.items():
            if arguments["has_buffer"] and arguments[name] != unset:
                raise ConfigError(f"{name} applies to our replay buffer, which buffer replaces.")
        values = {field.name: arguments[field.name] for field in dataclasses.fields(cls)}
        for name in (field.name for field in dataclasses.fields(cls) if field.type is int):
            if values[name] is not None or name == "total_frames":
                least = 0 if name in _MAY_BE_ZERO else 2 if name == "group_size" else 1
                values[name] = check_int(name, values[name], least)
        for name in ("priority_alpha", "priority_beta", "hindsight", "dataset_share"):
            if values[name] is not None or name in ("priority_beta", "hindsight"):
                check_range(name, values[name], 0, 1)
        for name in ("updates_per_frame", "worker_timeout"):
            values[name] = None if values[name] is None else check_range(name, values[name], 1e-6)
        for name in ("buffer_device", "acting_device"):
            if values[name] not in ("auto", "cpu", "learner"):
                raise ConfigError(f"{name} must be auto, cpu or learner, got {values[name]!r}.")
        if not names.is_list(values["info_keys"]):
            raise ConfigError(f"info_keys must be a list, got {values['info_keys']!r}.")
        values["info_keys"] = tuple(values["info_keys"])
        values["info_metrics"] = check_metrics(values["info_metrics"] or {})
        return cls(**values)

    @property
    def update_ratio(self) -> float:
        """Updates for each frame of one rank. With groups, that is for episodes of one step."""
        if self.group_size:
            return self.rollout_updates(self.num_envs) / self.num_envs
        return self.passes / self.batch_size if self.passes else self.updates_per_frame

    def rollout_updates(self, rows: int) -> int:
        """With groups: the updates of a cycle in which no rank has more than this many rows."""
        return self.passes * math.ceil(rows / self.batch_size)

    @property
    def is_all_warm_up(self) -> bool:
        """Whether the run ends before it has collected `learning_starts` frames."""
        return self.learning_starts >= self.total_frames

    @property
    def processes(self) -> int:
        """The number of worker processes of a rank."""
        return 0 if self.offline else max(self.workers, int(self.asynchronous))

    @property
    def arrangement(self) -> int:
        """Runs can exchange the state of their envs if this is equal."""
        if self.offline or self.has_source:
            return -1 if self.offline else -2
        if self.group_size:
            return -3
        return self.processes if self.asynchronous else 0

    def arguments(self) -> dict[str, Any]:
        """The fields that are arguments of `RLDataModule`."""
        return {
            name: value for name, value in dataclasses.asdict(self).items() if not name.startswith("has_")
        }

    def frames_per_step(self, ranks: int) -> int:
        """The frames of a Lightning batch, over all ranks."""
        return self.frames_per_cycle * self.cycles_per_step * ranks

    def steps_per_epoch(self, ranks: int) -> int:
        """The length of a Lightning epoch."""
        return math.ceil(self.frames_per_epoch / self.frames_per_step(ranks))

    def updates(self, ranks: int, steps: int | None, *, uneven: bool, prefilled: bool) -> int:
        """The most updates that the run can have.

        Args:
            ranks: The number of ranks.
            steps: The most Lightning batches, if they are limited.
            uneven: Whether envs may take filler steps, so that the run can end on any frame.
            prefilled: Whether a dataset counts towards `learning_starts`.
        """
        envs = self.num_envs * ranks
        frames = self.total_frames + envs - 1 if uneven else math.ceil(self.total_frames / envs) * envs
        frames = frames if steps is None else min(frames, steps * self.frames_per_step(ranks))
        paid = frames if prefilled else max(frames - self.learning_starts, 0)
        return math.floor(paid / ranks * self.update_ratio + 1e-6)

    def resolve(self, needs: Needs, num_envs: int, seed: int, ranks: int, *, prefilled: bool) -> "DataConfig":
        """Fill in what is unset, and check the combination.

        Args:
            needs: The agent's.
            num_envs: How many envs a rank really has. With groups, 1 means that it is unset.
            seed: The seed, given or drawn.
            ranks: The number of ranks.
            prefilled: Whether the run has a dataset.
        """
        name = needs.name
        for option in _REPLAY_ONLY if needs.on_policy else ("passes",):
            if getattr(self, option):
                kind = "each rollout once" if needs.on_policy else "from a replay buffer"
                raise ConfigError(f"{option} does not apply to {name}, which learns {kind}.")
        if self.asynchronous and needs.on_policy and not needs.corrects_lag:
            raise ConfigError(
                f"asynchronous: {name} is on-policy, so it must learn from what its present weights "
                "collect, and asynchronous collectors act with older ones. Use workers alone, or PPO."
            )
        defaults: dict[str, Any] = {"learning_starts": 0, "offline": False, "priority_alpha": 0.0}
        defaults |= {**(_ROLLOUT if needs.on_policy else _REPLAY), **needs.data_defaults}
        defaults |= {"offline": False} if self.has_source else {}
        if defaults["offline"] if self.offline is None else self.offline:
            defaults |= {"learning_starts": 0, "frames_per_cycle": _OFFLINE_CYCLE}
        if prefilled and needs.window:  # Its policy clones all rows, and random ones would spoil that.
            defaults["learning_starts"] = 0
        defaults.pop("group_size", None)  # It depends on the env too, and has been decided.
        defaults["frames_per_cycle"] = math.ceil(defaults["frames_per_cycle"] / num_envs) * num_envs
        if self.group_size:
            num_envs = _GROUPS * self.group_size if num_envs == 1 else num_envs
            # The frames are the fewest that a cycle can have.
            defaults |= {"frames_per_cycle": num_envs, "batch_size": max(defaults["batch_size"], num_envs)}
        elif needs.on_policy:
            rollout = self.frames_per_cycle or defaults["frames_per_cycle"]
            defaults["batch_size"] = min(defaults["batch_size"], rollout)
        defaults["frames_per_epoch"] = math.ceil(self.total_frames / EPOCHS)
        epoch = self.frames_per_epoch or defaults["frames_per_epoch"]
        defaults["frames_per_log"] = math.ceil(epoch / _LOGS_PER_EPOCH)
        unused = _FOR_OUR_BUFFER if self.has_buffer else {}
        unset = {k: value for k, value in defaults.items() if getattr(self, k) is None and k not in unused}
        info_keys = tuple(dict.fromkeys((*self.info_keys, *needs.info_keys)))
        resolved = dataclasses.replace(self, **unset, info_keys=info_keys, num_envs=num_envs, seed=seed)
        resolved.check(ranks)
        return resolved

    def check(self, ranks: int) -> None:
        """Refuse resolved values that do not fit each other."""
        cycle = self.frames_per_cycle
        if self.group_size and self.num_envs % self.group_size:
            raise ConfigError(f"num_envs={self.num_envs} must be a multiple of group_size={self.group_size}.")
        if self.group_size and cycle != self.num_envs:
            raise ConfigError(
                "frames_per_cycle does not apply with group_size, where a cycle is one episode of each env. "
                "Set num_envs instead."
            )
        if cycle % self.num_envs:
            raise ConfigError(f"frames_per_cycle={cycle} must be a multiple of num_envs={self.num_envs}.")
        if self.workers > self.num_envs:
            raise ConfigError(f"workers={self.workers} needs at least as many envs: raise num_envs.")
        if self.passes and self.batch_size > cycle and not self.group_size:
            raise ConfigError(f"batch_size={self.batch_size} exceeds frames_per_cycle={cycle}.")
        if self.buffer_size and self.buffer_size < max(cycle * ranks, self.learning_starts):
            raise ConfigError(
                f"buffer_size={self.buffer_size} must hold learning_starts={self.learning_starts} "
                f"frames, and a cycle of every rank ({cycle * ranks} with num_envs={self.num_envs})."
            )
