"""Parallelised Q-network (Gallici et al., 2025): Q(lambda) on rollouts, without replay or target."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    Loss,
    Networks,
    Objective,
    QNetwork,
    RLModule,
    Scalar,
    Schedule,
    Scheduled,
    Step,
    check_range,
    gae,
    weighted_mean,
)


class PQN(RLModule):
    """Q-learning on many envs at once, for Discrete actions. Layer norm keeps it stable.

    Args:
        q_lambda: How far targets look ahead: 0 is one step, and 1 the whole return.
        epsilon: The chance of a random action; a number or a schedule. With `init_from`, 0.05 if unset.
    """

    on_policy = True
    data_defaults = {"frames_per_cycle": 2048, "batch_size": 128, "passes": 4}  # noqa: RUF012
    mlp_options = {"actor": {"layer_norm": True}, "critic": {"layer_norm": True}}  # noqa: RUF012

    def __init__(
        self,
        *,
        q_lambda: float = 0.65,
        epsilon: Schedule = {"start": 1.0, "end": 0.05, "fraction": 0.2},  # noqa: B006
        max_grad_norm: float | None = 10.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_grad_norm=max_grad_norm, **kwargs)
        self.q_lambda = check_range("q_lambda", q_lambda, 0, 1)
        self.epsilon = Scheduled(self.warm_default("epsilon", epsilon, 0.05), "epsilon")

    def build(self, networks: Networks) -> nn.Module:
        return QNetwork(networks, Scalar(), self.epsilon, dueling=False)

    def annotate(self, chunk: TensorDict) -> TensorDict:
        # G = r + gamma ((1 - lambda) max Q' + lambda G') is max Q plus its generalised advantage.
        columns = self.in_microbatches(self._evaluate, chunk.flatten(0, 1))
        reward, best, next_value = (column.view(chunk["next", "reward"].shape) for column in columns)
        ends = chunk["next", "terminated"], chunk["next", "done"]
        chunk["value_target"] = best + gae(reward, best, next_value, *ends, self.gamma, self.q_lambda)
        return chunk

    def _evaluate(self, rows: TensorDict) -> tuple[Tensor, ...]:
        rows = self.prepare(rows)
        return rows["next", "reward"], *(self.actor(step).logits.amax(-1) for step in (rows, rows["next"]))

    def estimates(self, step: Step, action: Tensor) -> dict[str, Tensor]:
        return self.actor.estimates(step)

    def objectives(self) -> list[Objective]:
        return [Objective("critic", self.loss, [self.actor])]

    def loss(self, batch: TensorDict) -> Loss:
        """(Q(s, a) - G)^2."""
        values = self.actor(batch)
        q = values.select(values.logits, batch["action"])
        error = q - batch["value_target"].squeeze(-1)
        return weighted_mean(error.square(), batch.get("weight", None)), {"value": q}
