"""Making our replay buffers: for collected rows, and for a dataset that is kept apart from them."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from lightning_rl.buffers.compact import CompactStorage
from lightning_rl.buffers.dataset import DatasetBuffer
from lightning_rl.buffers.decoding import DecodingBuffer, picture_bytes
from lightning_rl.buffers.hindsight import ACHIEVED, DESIRED, Hindsight
from lightning_rl.buffers.ragged import RaggedStorage
from lightning_rl.buffers.replay import ReplayBuffer
from lightning_rl.buffers.storage import Allocator, DatasetAllocator, Storage
from lightning_rl.core.memory import check_fits, free_memory
from lightning_rl.core.ragged import Ragged
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive
from lightning_rl.datasets.pieces import Selection
from lightning_rl.envs import wrappers
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.repeat import ActionRepeat
from lightning_rl.errors import ConfigError
from lightning_rl.pipeline.config import DataConfig
from lightning_rl.pipeline.view import AgentView
from lightning_rl.postproc.chain import Chain
from lightning_rl.specs import Key

_CPU = torch.device("cpu")
#: A dataset that would take more than this share of the free memory goes to files instead.
_DATASET_MEMORY = 0.25


@dataclasses.dataclass
class Replays:
    """Makes one rank's replay buffers.

    Attributes:
        env: One of those that train, if there are any.
        seed: Seeds the sampling.
        progress: Gives the share of the run that is done.
    """

    settings: DataConfig
    agent: AgentView
    layout: Layout
    chain: Chain
    ranks: Ranks
    env: object
    seed: int
    progress: Callable[[], float]

    def __post_init__(self) -> None:
        self._envs = len(self.chain.buffer_envs(np.zeros(self.settings.num_envs)))
        self._on_host = self.ranks.size // self.ranks.nodes

    def collected(self, known_rows: int) -> ReplayBuffer:
        """For the rows that the run collects, after `known_rows` from a dataset or a checkpoint."""
        settings, ranks = self.settings, self.ranks
        # Twice the budget, since envs with filler steps do not all give equally many rows.
        most = known_rows + (0 if settings.offline else 2 * settings.total_frames)
        rows = min(settings.buffer_size, most + settings.frames_per_cycle * ranks.size)
        capacity = math.ceil(rows / (ranks.size * self._envs)) * self._envs
        device = self._device(capacity * self.layout.row_bytes())
        storage = self._storage(capacity, Allocator(device, settings.buffer_dir, self._on_host), ())
        return ReplayBuffer(*self._arguments(storage))

    def dataset(self, rows: Selection, threads: int) -> DatasetBuffer:
        """For this rank's share of a dataset. The learner has this many `threads`."""
        settings, images = self.settings, rows.dataset.images
        capacity = math.ceil(len(rows) / (self.ranks.size * self._envs)) * self._envs
        left_out = [*self.layout.acted, *(images.shapes if images else ())]
        size = capacity * self.layout.row_bytes(left_out)
        device, folder = _CPU if images else self._device(size), settings.buffer_dir
        if folder is None and device == _CPU and size > _DATASET_MEMORY * free_memory(self._on_host):
            folder = tempfile.gettempdir()
        storage = self._storage(capacity, DatasetAllocator(device, folder, self._on_host), left_out)
        arguments = (self.layout.acted, *self._arguments(storage))
        if not images:
            return DatasetBuffer(*arguments)
        refused = {"priority_alpha": settings.priority_alpha, "hindsight": settings.hindsight}
        refused |= {"buffer_device=learner": settings.buffer_device == "learner"}
        if name := next(filter(refused.get, refused), None):
            raise ConfigError(f"{name} does not apply to a dataset whose images are decoded ahead of time.")
        what = f"batch_size: decoding the pictures of {settings.batch_size:,} rows, one minibatch ahead,"
        check_fits(
            what,
            2 * settings.batch_size * picture_bytes(images, self.agent.needs),
            free_memory(self._on_host),
        )
        seed, workers = derive(settings.seed, "dataset", self.ranks.rank), settings.dataset_workers or threads
        return DecodingBuffer(images, self.agent.needs.next_observation, workers, seed, self.seed, *arguments)

    def _arguments(self, storage: Storage) -> tuple[Any, ...]:
        settings, needs, first = self.settings, self.agent.needs, self.settings.priority_beta
        priorities = (settings.priority_alpha, lambda: first + (1 - first) * min(self.progress(), 1))
        hindsight = self._hindsight() if settings.hindsight else None
        return storage, self._envs, self.seed, needs.sequences, *priorities, hindsight, needs.window

    def _storage(self, capacity: int, allocator: Allocator, left_out: Collection[Key]) -> Storage:
        leaves, is_compact = self.layout.spec.observations.items(), self.settings.compact_images
        images = {key: leaf.shape for key, leaf in leaves if leaf.is_image and is_compact}
        if is_compact and not images:
            raise ConfigError(f"compact_images: {self.agent.policy.spec.observation} has no uint8 image.")
        # The storage checks again, once the first rows show the pools of images and what the postproc leaves.
        if self.chain.keeps_layout:
            allocator.check(capacity * self.layout.row_bytes([*left_out, *images]))
        storage = Storage(capacity, allocator)
        if images := {key: shape for key, shape in images.items() if key not in left_out}:
            storage = CompactStorage(capacity, allocator, images, self._envs, self.agent.needs.n_step)
        return RaggedStorage(storage, ragged) if (ragged := Ragged(self.layout.spec)) else storage

    def _device(self, size: int) -> torch.device:
        settings, learner = self.settings, self.agent.device
        choice, host_only = settings.buffer_device, settings.buffer_dir or settings.compact_images
        if choice == "learner" and host_only and learner != _CPU:
            raise ConfigError("buffer_device: buffer_dir and compact_images keep replay on the CPU.")
        if choice == "auto":
            fits = learner.type == "cuda" and size < torch.cuda.mem_get_info(learner)[0] / 2
            return learner if fits and not host_only else _CPU
        return learner if choice == "learner" else _CPU

    def _hindsight(self) -> Hindsight:
        env: Any = self.env
        agent, leaves = self.agent, self.layout.spec.observations
        has_goals = all(key in leaves and not leaves[key].is_ragged for key in (DESIRED, ACHIEVED[1:]))
        if isinstance(env, VectorEnv) or not (has_goals and env and env.has_wrapper_attr("compute_reward")):
            raise ConfigError(
                "hindsight needs a single goal env: one with the observation keys achieved_goal and "
                "desired_goal, each of a fixed shape, and the method compute_reward."
            )
        if agent.needs.n_step > 1 or agent.needs.sequences or agent.needs.window or agent.policy.state_size:
            raise ConfigError(
                "hindsight relabels single steps, so it cannot be combined with n_step above 1 (whose "
                "summed rewards are for the old goal) or memory, sequences or a stateful actor (whose stored "
                "states are)."
            )
        for layer in wrappers.layers(env):
            if hasattr(layer, "compute_reward"):
                break
            if wrappers.changes_rewards(layer) or isinstance(layer, ActionRepeat):
                name = "action_repeat" if isinstance(layer, ActionRepeat) else type(layer).__name__
                raise ConfigError(
                    f"hindsight takes rewards from the env's compute_reward, and {name} changes only the "
                    "others. Change them in the env, and in that method."
                )
        return Hindsight(env, self.settings.hindsight)
