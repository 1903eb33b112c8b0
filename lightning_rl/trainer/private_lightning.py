"""The private names of Lightning that we use. tests/trainer/ pins what each is for."""

import contextlib
import datetime
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.core import optimizer as parsing
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer import call

from lightning_rl.errors import ConfigError

#: Lightning sets this attribute of a module twenty times a batch.
HOOK_NAME = "_current_fx_name"
_AUTOMATIC: Any = types.SimpleNamespace(automatic_optimization=True)

call_callbacks, call_module = call._call_callback_hooks, call._call_lightning_module_hook
#: Runs `configure_model` in the contexts that the strategy and the precision ask for.
configure_model = call._call_configure_model


def has_trainer(module: LightningModule) -> bool:
    """Whether a module is attached to a Trainer. Reading `trainer` would raise if it is not."""
    return module._trainer is not None


def coming_checkpoint(trainer: Trainer) -> Any:
    """The path that the running stage is about to load, if any. `ckpt_path` is set only once it does."""
    run = Trainer._run.__code__
    frames = (frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is run)
    return next((local["ckpt_path"] for local in frames if local["self"] is trainer), None)


def has_begun(logger: CSVLogger) -> bool:
    """Whether a logger has opened its folder."""
    return logger._experiment is not None


def count_step(trainer: Trainer) -> None:
    """Advance `global_step` by one, however many optimizer steps the batch took."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def pass_to_next_batch(trainer: Trainer) -> bool:
    """Count as the loop would between two `training_step` calls, unless the next ends the epoch."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if max(progress.current.ready, fetcher.fetched) + 1 >= trainer.num_training_batches:
        return False
    fetcher.fetched += 1
    progress.increment_processed()
    progress.increment_completed()
    progress.increment_ready()
    progress.increment_started()
    return True


def skip_batches(trainer: Trainer, count: int) -> int:
    """Let this batch stand for up to `count` more, until the next validation or the epoch's end.

    Returns how many it skipped.
    """
    fetcher: Any = trainer.fit_loop._data_fetcher
    progress = trainer.fit_loop.epoch_loop.batch_progress
    left = int(trainer.num_training_batches) - progress.current.ready
    counted = progress.total if trainer.check_val_every_n_epoch is None else progress.current
    count = int(min(count, left, -counted.ready % (trainer.val_check_batch or 1)))
    fetcher.fetched += count
    progress.increment_by(count, is_last_batch=count == left)
    return count


def ends_epoch(trainer: Trainer) -> bool:
    """Whether the present batch is its epoch's last, by the loader or by `limit_train_batches`."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def saves_often(callback: object) -> bool:
    """Whether it is a `ModelCheckpoint` that counts steps, or whose interval is under a second."""
    if not isinstance(callback, ModelCheckpoint):
        return False
    interval = callback._train_time_interval
    return callback._every_n_train_steps > 0 or (interval is not None and interval.total_seconds() < 1)


def set_logger_step(trainer: Trainer, frames: int) -> None:
    """Make frames the x value of all that Lightning itself logs next."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = frames


def run_timed_checkpoints(trainer: Trainer) -> None:
    """Let `ModelCheckpoint(train_time_interval=...)` save, as it would under automatic optimisation."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ModelCheckpoint) and callback._train_time_interval:
            callback.on_train_batch_end(trainer, _AUTOMATIC, None, None, 0)


def fixed_paths(saver: ModelCheckpoint) -> list[str]:
    """The files that a saver will write, as far as their names depend on nothing."""
    names = [saver.filename if saver.save_top_k else None, saver.save_last and saver.CHECKPOINT_NAME_LAST]
    fixed = [name for name in names if name and "{" not in name and not saver._enable_version_counter]
    return [saver.format_checkpoint_name({}, name) for name in fixed]


def training_modes(trainer: Trainer) -> dict[str, bool]:
    """Whether each module is in training mode, apart from the validation that may be running."""
    if trainer.validating:
        return dict(trainer.fit_loop.epoch_loop.val_loop._module_mode.mode)
    return {name: module.training for name, module in trainer.lightning_module.named_modules()}


def set_up_optimizers(trainer: Trainer, updates: int) -> None:
    """Run `configure_optimizers`, and read its schedulers as under automatic optimization.

    Manual optimization would drop their monitors. Meanwhile `estimated_stepping_batches` is `updates`.
    """
    cls, agent = type(trainer), trainer.lightning_module
    trainer.__class__ = type(cls.__name__, (cls,), {"estimated_stepping_batches": updates})
    try:
        configured = call_module(trainer, "configure_optimizers")
    finally:
        trainer.__class__ = cls
    optimizers, schedulers, monitor = parsing._configure_optimizers([] if configured is None else configured)
    configs = parsing._configure_schedulers_automatic_opt(schedulers, monitor)
    parsing._validate_optimizers_attached(optimizers, configs)
    parsing._validate_scheduler_api(configs, agent)
    trainer.strategy.optimizers, trainer.strategy.lr_scheduler_configs = optimizers, configs


@contextlib.contextmanager
def replacing(owner: object, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Let Lightning call `replacement` in place of a method of its strategy or its loop."""
    setattr(owner, method, replacement)
    try:
        yield
    finally:
        delattr(owner, method)


@contextlib.contextmanager
def without_gradient_hooks(trainer: Trainer) -> Iterator[None]:
    """Keep the precision plugin from calling the user's hooks, which the update calls by itself."""
    with contextlib.ExitStack() as undo:
        for method in ("pre_backward", "post_backward", "_after_closure"):
            undo.enter_context(replacing(trainer.precision_plugin, method, lambda first, *_: first))
        yield


def strategy_timeout(trainer: Trainer) -> datetime.timedelta | None:
    """How long the strategy's collectives wait."""
    return getattr(trainer.strategy, "_timeout", None)


def prefer_data_parallel(strategy: ModelParallelStrategy) -> None:
    """Fill in the sizes that are `auto`. Lightning's choice, tensor parallelism, would need a plan."""
    ranks, data = strategy.num_nodes * strategy.num_processes, strategy._data_parallel_size
    if (tensor := strategy._tensor_parallel_size) == "auto":
        strategy._tensor_parallel_size = tensor = 1 if data == "auto" else max(ranks // data, 1)
    if data == "auto":
        strategy._data_parallel_size = data = max(ranks // tensor, 1)
    if data * tensor != ranks:
        raise ConfigError(
            f"data_parallel_size={data} times tensor_parallel_size={tensor} must be the number of ranks, "
            f"which devices and num_nodes make {ranks}."
        )


def saves_shards(strategy: ModelParallelStrategy) -> bool:
    """Its argument `save_distributed_checkpoint`."""
    return strategy._save_distributed_checkpoint


def has_comm_hook(trainer: Trainer) -> bool:
    """Whether the strategy was given a `ddp_comm_hook`."""
    return bool(getattr(trainer.strategy, "_ddp_comm_hook", None))


def is_from_tuner(callback: object) -> bool:
    """Whether the `Tuner` added this callback."""
    return getattr(callback, "_early_exit", False)


def unbind_from_epochs(averaging: StochasticWeightAveraging) -> None:
    """Let it hand over its average in whichever epoch is the last."""
    averaging._max_epochs = -1


class LeavesCheckpointUnread:
    """A base for a `LightningCLI`, which would let a checkpoint's arguments override the command line."""

    def _parse_ckpt_path(self) -> None:
        pass
