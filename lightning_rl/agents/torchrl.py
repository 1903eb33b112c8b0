"""Any TorchRL loss as an agent."""

import dataclasses
import warnings
from typing import Any, NoReturn

from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn

from lightning_rl import ConfigError, EnvSpec, Loss, Networks, Objective, RLModule, Step, require

_SWAPS = "lets TorchRL swap weights in and out of its networks"


@dataclasses.dataclass
class TorchRLParts:
    """What a TorchRL training script would build.

    Args:
        loss: A `LossModule`. The sum of its outputs whose names start with `loss` is minimised.
        policy: The TensorDict module that reads `observation` and writes `action`, in the env's units.
        updater: The loss's `TargetNetUpdater`, which is stepped after every update.
        advantage: On-policy: the value estimator, such as `GAE`, which is run on every chunk.
    """

    loss: nn.Module
    policy: nn.Module
    updater: Any = None
    advantage: nn.Module | None = None


class _Choice:
    def __init__(self, policy: nn.Module, step: Step) -> None:
        leaf = step["observation"]
        while not isinstance(leaf, Tensor):
            leaf = next(iter(leaf.values()))
        self._policy, self._step = policy, TensorDict(step, [len(leaf)])

    def _act(self, kind: InteractionType) -> Tensor:
        with set_interaction_type(kind):
            return self._policy(self._step)["action"]

    def sample(self) -> Tensor:
        return self._act(InteractionType.RANDOM)

    def mode(self) -> Tensor:
        return self._act(InteractionType.DETERMINISTIC)


class _Actor(nn.Module):
    def __init__(self, policy: nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, step: Step) -> _Choice:
        return _Choice(self.policy, step)


class _Updater:
    every = 1

    def __init__(self, updater: Any) -> None:
        self._updater = updater

    def __call__(self) -> None:
        self._updater.step()


class TorchRLModule(RLModule):
    """Trains a TorchRL loss. A subclass defines `make`, and sets `on_policy` if it is.

    The networks are the subclass's own, so the arguments that shape ours have no effect, and warn.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.refuse("activation_checkpointing", why=_SWAPS)
        shaping = {"hidden", "activation", "network", "critic_network", "critic_keys"}
        if not (kwargs.get("share_encoder") or kwargs.get("memory")):
            shaping |= {"encoders", "actor_keys"}
        if unused := ", ".join(name for name in kwargs if name in shaping and self.sets(name)):
            agent = type(self).__name__
            warnings.warn(f"{agent} builds its networks in make, which is not given {unused}.", stacklevel=2)

    def make(self, spec: EnvSpec) -> TorchRLParts:
        """Build the loss and its policy for an env."""
        raise NotImplementedError

    def build(self, networks: Networks) -> nn.Module:
        require("torchrl", "torchrl", type(self).__name__)
        parts = self.make(networks.spec)
        # SAC's losses make this buffer when it is first read, which must be before a state loads.
        getattr(parts.loss, "target_entropy", None)
        self.loss_module, self._parts = parts.loss, parts
        return _Actor(parts.policy)

    def annotate(self, chunk: TensorDict) -> TensorDict:
        prepared = self.prepare(chunk.flatten(0, 1)).reshape(chunk.shape).copy()
        policy: Any = self._parts.policy
        if hasattr(policy, "get_dist"):
            log_prob = policy.get_dist(prepared.copy()).log_prob(prepared["action"])
            chunk[policy.log_prob_keys[0]] = log_prob
        if self._parts.advantage is not None:
            estimated = self._parts.advantage(prepared)
            chunk.update(estimated.exclude(*chunk.keys()))
        return chunk

    def objectives(self) -> list[Objective]:
        return [Objective("torchrl", self.loss, [self.loss_module])]

    def configure_sharding(self) -> NoReturn:
        raise ConfigError(f"Sharding does not apply to {type(self).__name__}, which {_SWAPS}. Use ddp.")

    def followers(self) -> list[Any]:
        return [_Updater(self._parts.updater)] if self._parts.updater else []

    def loss(self, batch: TensorDict) -> Loss:
        """The sum of the module's losses, with all of its outputs as metrics."""
        outputs = {k: v for k, v in self.loss_module(batch).items() if isinstance(v, Tensor)}
        losses = [value.mean() for name, value in outputs.items() if name.startswith("loss")]
        outputs.pop("loss", None)
        if (td_error := batch.get("td_error", None)) is not None:
            outputs["td_error"] = td_error.reshape(len(batch), -1).mean(-1)
        return sum(losses[1:], losses[0]), outputs
