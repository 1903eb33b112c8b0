"""What a `ModelParallelStrategy` needs beyond Lightning's own, to keep our promises about checkpoints."""

import os
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor

from lightning_rl.checkpoint import folder, io
from lightning_rl.core import shards
from lightning_rl.core.aliases import Checkpoint
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.adjustments import AtomicCheckpointIO
from lightning_rl.trainer.agent import agent_internals
from lightning_rl.trainer.data import data_internals


class ShardingStrategy(ModelParallelStrategy):
    """Shards the agent when it has its first weights, and then saves and restores in the order of `ddp`."""

    restore_checkpoint_after_setup, lightning_restore_optimizer = False, True
    optimizer_state = Strategy.optimizer_state
    lightning_module_state_dict = Strategy.lightning_module_state_dict

    def setup_environment(self) -> None:
        private_lightning.prefer_data_parallel(self)
        super().setup_environment()

    def setup(self, trainer: Trainer) -> None:
        self._shard()
        super().setup(trainer)
        self._step_one_by_one()

    def _step_one_by_one(self) -> None:
        """On a GPU, an optimizer would join sharded and whole tensors in one call."""
        for optimizer in self.optimizers:
            for group in (optimizer.defaults, *optimizer.param_groups):
                if group.get("foreach", False) is None:
                    group["foreach"] = False

    def _shard(self) -> None:
        module: Any = self.lightning_module
        agent, trainer = agent_internals(module), module.trainer
        # To predict, each rank calls the networks as often as its own data needs.
        if agent.agent.spec is not None and not agent.sharding and trainer.state.fn != "predict":
            self.precision_plugin.convert_module(module)
            agent.shard(self.device_mesh, self.root_device, data_internals(trainer.datamodule).ranks)

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: Any, storage_options: Any = None) -> None:
        is_run = "optimizer_states" in checkpoint and isinstance(self.checkpoint_io, AtomicCheckpointIO)
        path = os.fspath(filepath)
        path, in_shards = self.broadcast((path, is_run and io.can_be_folder(path)))
        if in_shards and private_lightning.saves_shards(self):
            trainer: Any = self.lightning_module and self.lightning_module.trainer
            io.write_sharded(checkpoint, path, data_internals(trainer.datamodule).ranks)
            return

        def gathered(tensor: Tensor, _: str) -> Tensor | None:
            tensor = shards.whole(tensor)
            return tensor.cpu() if self.is_global_zero else None

        whole = folder.replaced(checkpoint, shards.is_sharded, gathered)
        Strategy.save_checkpoint(self, whole, path, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if not isinstance(self.checkpoint_io, AtomicCheckpointIO):
            return Strategy.load_checkpoint(self, checkpoint_path, weights_only)
        return io.read(self.broadcast(os.fspath(checkpoint_path)), leave=io.TENSORS)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._shard()  # First, so that each rank reads only its own shards.
        Strategy.load_model_state_dict(self, checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        Strategy.load_optimizer_state_dict(self, checkpoint)
        self._step_one_by_one()


def adopt(strategy: Strategy) -> None:
    """Put `ShardingStrategy` beneath the class of a user's `ModelParallelStrategy`."""
    if isinstance(strategy, ModelParallelStrategy) and not isinstance(strategy, ShardingStrategy):
        own = () if type(strategy) is ModelParallelStrategy else (type(strategy),)
        strategy.__class__ = type(type(strategy).__name__, (*own, ShardingStrategy), {})
