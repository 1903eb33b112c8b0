"""Errors of torch's that large models meet, with the arguments of ours that would help."""

import contextlib
from collections.abc import Iterator

import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_rl.errors import ConfigError, RunError
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.data import DataInternals

_FULL = ("can't allocate memory", "not enough memory", "out of memory")
_NOT_ON_SHARDS = ("Sharding propagation failed", "its data is not allocated yet", "storage of size 0")
_WITHOUT_COMPILE = ", without compile"


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """Code that catches torch's own error catches this too."""


def explain(error: Exception, agent: AgentInternals, data: DataInternals, *, is_running: bool) -> None:
    """Raise a better error, if there is one. Unless `is_running`, nothing but weights takes memory."""
    if isinstance(error, RunError):
        return
    if agent.sharding and "mixed torch.Tensor and DTensor" in str(error):
        raise ConfigError(
            "configure_sharding: some code reads a sharded weight without calling the unit that holds it. "
            "Make a unit of the module whose forward reads it, or leave the layer out."
        ) from error
    if agent.sharding and any(words in str(error) for words in _NOT_ON_SHARDS):
        raise ConfigError(
            "Some code does what torch cannot do on sharded tensors, such as Adafactor, Lightning's "
            "grad_norm or a gradient penalty. Leave those networks out in configure_sharding, or use ddp."
        ) from error
    if isinstance(error, MemoryError) or any(words in str(error) for words in _FULL):
        options = {
            "activations": [*_for_activations(agent, data)] if is_running else [],
            "weights and optimizer state": [*_for_weights(agent)],
            "data": [*_for_data(agent, data)] if is_running else [],
        }
        advice = " ".join(f"For {what}: {'; '.join(own)}." for what, own in options.items() if own)
        device = agent.module.trainer.strategy.root_device
        raise OutOfMemory(f"Out of memory on {device}. {advice}") from error


@contextlib.contextmanager
def placing_weights(agent: AgentInternals, data: DataInternals) -> Iterator[None]:
    """A context that `explain`s errors while networks are built or moved."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        explain(error, agent, data, is_running=False)
        raise


def _for_activations(agent: AgentInternals, data: DataInternals) -> Iterator[str]:
    if (size := data.settings.microbatch_size) != 1:
        below = min(size or data.settings.batch_size, data.settings.batch_size)
        yield f"set the data's microbatch_size below {below}, which changes no gradient"
    if not agent.recomputes:
        yield f"set the agent's activation_checkpointing{_WITHOUT_COMPILE if agent.compiled else ''}"
    if agent.module.trainer.precision in ("32-true", "64-true"):
        yield "use precision bf16-mixed"


def _for_weights(agent: AgentInternals) -> Iterator[str]:
    trainer = agent.module.trainer
    is_sharded = isinstance(trainer.strategy, ModelParallelStrategy)
    flag = f"--trainer.strategy fsdp2{_WITHOUT_COMPILE if agent.compiled else ''}"
    yield "use more devices" if is_sharded else f"shard them over several devices ({flag})"
    if trainer.precision != "bf16-true":
        yield "freeze large parts, and use precision bf16-true"


def _for_data(agent: AgentInternals, data: DataInternals) -> Iterator[str]:
    settings = data.settings
    if settings.num_envs > 1:
        yield f"lower num_envs from {settings.num_envs}"
    if settings.buffer_size and agent.module.device.type != "cpu" and settings.buffer_device != "cpu":
        yield "set buffer_device to cpu"
