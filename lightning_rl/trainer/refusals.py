"""The parts of Lightning that cannot work here, each with the reason and what to use instead."""

from typing import Any

from lightning.pytorch import Trainer, callbacks, strategies

from lightning_rl.errors import ConfigError
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.backend import StrategyBackend
from lightning_rl.trainer.data import DataInternals
from lightning_rl.update.backend import GradientBackend

_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true")
_CALLBACKS: dict[type, str] = {
    callbacks.LearningRateFinder: (
        "LearningRateFinder (Tuner.lr_find) picks the rate at which the loss falls fastest, but in RL "
        "the loss does not say how good the policy is. Search model.lr with sweep."
    ),
    callbacks.BatchSizeFinder: (
        "BatchSizeFinder (Tuner.scale_batch_size) picks the largest batch that fits in memory, but in RL "
        "that changes what is learnt. Set batch_size, or search it with sweep."
    ),
    callbacks.GradientAccumulationScheduler: (
        "GradientAccumulationScheduler does not apply, since every minibatch is an update. Raise batch_size, "
        "and set microbatch_size."
    ),
    callbacks.SpikeDetection: (
        "SpikeDetection needs one loss for each batch, and a cycle has any number. A loss that is not "
        "finite ends the run already; for large ones, use EarlyStopping with a divergence_threshold."
    ),
    callbacks.ModelPruning: (
        "ModelPruning changes the networks' structure, which targets, acting copies and checkpoints would "
        "not follow. Prune the trained agent with torch.nn.utils.prune."
    ),
}


def strategy_refusal(name: str) -> ConfigError:
    """Why FSDP1, DeepSpeed and their like cannot work."""
    return ConfigError(
        f"trainer.strategy: {name} takes over parameters and optimizers, and cannot serve several "
        "objectives. Use ddp or, to shard, --trainer.strategy fsdp2 (in Python, ModelParallelStrategy())."
    )


def check_trainer(trainer: Trainer) -> None:
    """Refuse a strategy, precision or option, before any process is set up."""
    strategy = trainer.strategy
    known = (strategies.SingleDeviceStrategy, strategies.DDPStrategy, strategies.ModelParallelStrategy)
    if not isinstance(strategy, known) or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise strategy_refusal(type(strategy).__name__)
    if trainer.precision not in _PRECISIONS:
        raise ConfigError(
            f"trainer.precision: {trainer.precision} would round rewards and lose small updates. "
            f"Use one of {', '.join(_PRECISIONS)}."
        )
    if trainer.gradient_clip_val:
        raise ConfigError("trainer.gradient_clip_val does not apply; set the agent's max_grad_norm.")
    if trainer.accumulate_grad_batches != 1:
        raise ConfigError(
            "trainer.accumulate_grad_batches does not apply. Raise the data's batch_size, and set its "
            "microbatch_size to the rows that fit in memory."
        )
    if private_lightning.has_comm_hook(trainer):
        raise ConfigError(
            "ddp_comm_hook does not apply, since each objective's gradient is one plain all-reduce."
        )


def check_sharding(trainer: Any, agent: AgentInternals) -> None:
    """Refuse what needs whole networks where they are to be sharded, and the reverse."""
    if not isinstance(trainer.strategy, strategies.ModelParallelStrategy):
        if agent.sharding:
            raise ConfigError(
                "trainer.strategy: an earlier Trainer has sharded this agent. Keep ModelParallelStrategy, or "
                "take the agent from a checkpoint with load_from_checkpoint."
            )
        return
    averaging = (callbacks.StochasticWeightAveraging, callbacks.WeightAveraging)
    asked = {type(each).__name__: True for each in trainer.callbacks if isinstance(each, averaging)}
    asked["compile"] = agent.compiled
    asked["gradient_backend"] = type(agent.gradient_backend) is not GradientBackend
    asked["A GradScaler"] = getattr(trainer.precision_plugin, "scaler", None) is not None
    if trainer.state.fn == "fit" and (name := next(filter(asked.get, asked), None)):
        raise ConfigError(
            f"{name} needs whole networks, and this strategy shards them. Leave it out, or use ddp."
        )


def check_backend(backend: GradientBackend, *, scales: bool) -> None:
    """Refuse float16 where the strategy would scale a loss that we have scaled."""
    if scales and isinstance(backend, StrategyBackend):
        raise ConfigError(
            "gradient_backend: StrategyBackend cannot scale losses for 16-mixed. Use bf16-mixed."
        )


def check_unused(trainer: Trainer) -> None:
    """Refuse a new run on a Trainer whose counters, logs and best scores are those of an earlier one."""
    if trainer.global_step and not trainer.ckpt_path:
        raise ConfigError(
            "This Trainer has run a fit already, and would mix the two runs. Make a new Trainer, or pass "
            "ckpt_path to go on with a run."
        )


def check_ignored(agent: AgentInternals, data: DataInternals) -> None:
    """Refuse an argument that would have no effect: of the agent, of one of its roles, or of the data."""
    messages = [message for member in agent.members.values() for message in member.ignored]
    if messages := messages + data.ignored():
        raise ConfigError(messages[0])


def check_callbacks(trainer: Any) -> None:
    """Refuse a callback, the agent's own included, before any is set up."""
    for callback in trainer.callbacks:
        for kind, message in _CALLBACKS.items():
            if isinstance(callback, kind):
                if private_lightning.is_from_tuner(callback):  # The Tuner would not remove it.
                    trainer.callbacks.remove(callback)
                raise ConfigError(message)


def check_averaging(trainer: Any) -> None:
    """Refuse `StochasticWeightAveraging` for the agents that it does not fit, once they have optimizers."""
    for swa in (c for c in trainer.callbacks if isinstance(c, callbacks.StochasticWeightAveraging)):
        if len(trainer.optimizers) != 1:
            raise ConfigError(
                f"StochasticWeightAveraging needs one optimizer, not {len(trainer.optimizers)}. "
                "Return one from configure_optimizers, or use WeightAveraging."
            )
        if swa.pl_module_contains_batch_norm(trainer.lightning_module):
            raise ConfigError(
                "StochasticWeightAveraging renews batch norm's statistics in an epoch without updates, "
                "which a fit does not have. Use WeightAveraging."
            )
