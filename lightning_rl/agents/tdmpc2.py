"""TD-MPC2 (Hansen et al., 2024): planning in a latent model that is learnt for its returns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    Component,
    Decision,
    Loss,
    Mode,
    Needs,
    Networks,
    Objective,
    ReturnScale,
    RLModule,
    Schedule,
    Sequences,
    SimNorm,
    StatefulActor,
    Step,
    TanhGaussianHead,
    Target,
    TwoHot,
    check_int,
    check_range,
    resolve_component,
    weighted_mean,
)


class TDMPC2(RLModule):
    """Temporal difference learning for model predictive control, for bounded Box actions.

    The defaults are the published model of 5 million parameters. `batch_size` counts rows, of which a
    sequence has `horizon`.

    Args:
        horizon: The steps that the model is unrolled for, in learning and in planning.
        latent: The size of a latent state, a multiple of 8.
        encoder_hidden: The widths of the encoder's hidden layers. `hidden` is for all other networks.
        planner: `MPPI`, with its options. With None, the policy prior acts alone.
        critics: The size of the critic ensemble.
        bins: The bins of the `TwoHot` rewards and values.
        tau: How far the target critics move towards the critics in each update.
        rho: What each further step of an unroll counts for in the losses.
        consistency_coef: The weight of the error of predicted latent states.
        reward_coef: The weight of the reward loss.
        value_coef: The weight of the critics' loss.
        entropy_coef: The weight of the prior's entropy, for each action dimension.
    """

    mlp_options = {  # noqa: RUF012
        "actor": {"layer_norm": True},
        "critic": {"layer_norm": True, "dropout": 0.01},
    }
    export_arguments = {"planner": None}  # noqa: RUF012

    def __init__(
        self,
        *,
        horizon: int = 3,
        latent: int = 512,
        encoder_hidden: Sequence[int] = (256,),
        planner: Component | None = "MPPI",
        critics: int = 5,
        bins: int = 101,
        tau: float = 0.01,
        rho: float = 0.5,
        consistency_coef: float = 20.0,
        reward_coef: float = 0.1,
        value_coef: float = 0.1,
        entropy_coef: float = 1e-4,
        hidden: Sequence[int] = (512, 512),
        activation: Component = "Mish",
        lr_by_part: dict[str, Schedule] | None = {"encoder": 9e-5},  # noqa: B006
        max_grad_norm: float | None = 20.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            hidden=hidden, activation=activation, lr_by_part=lr_by_part, max_grad_norm=max_grad_norm, **kwargs
        )
        unused = ("n_step", "memory", "sequence_length", "burn_in", "share_encoder", "critic_keys")
        self.refuse(*unused, "central_critic", why="learns from unrolls of its own latent model")
        self.horizon, self.latent = check_int("horizon", horizon), check_int("latent", latent)
        self.encoder_hidden, self.critics = encoder_hidden, check_int("critics", critics, 2)
        self.make_planner = None if planner is None else resolve_component("planner", planner, nn.Module)
        self.head = TwoHot(bins)
        self.tau, self.rho = check_range("tau", tau, 0, 1), check_range("rho", rho, 0, 1)
        self.consistency_coef = check_range("consistency_coef", consistency_coef, 0)
        self.reward_coef = check_range("reward_coef", reward_coef, 0)
        self.value_coef = check_range("value_coef", value_coef, 0)
        self.entropy_coef = check_range("entropy_coef", entropy_coef, 0)

    def needs(self) -> Needs:
        return dataclasses.replace(
            super().needs(),
            sequences=Sequences(self.horizon, cross_episodes=True, flatten=False),
            data_defaults={"batch_size": 256 * self.horizon, "learning_starts": 2500, **self.data_defaults},
        )

    def build(self, networks: Networks) -> nn.Module:
        model = (_Planner if self.make_planner else _Model)(networks, self)
        self.target, self.return_scale = Target(model.critic, self.tau), ReturnScale(self.tau)
        self._without_dropout = Mode(nn.ModuleList([model.critic, self.target]), training=False)
        return model

    def estimates(self, step: Step, action: Tensor) -> dict[str, Tensor]:
        return {"q": self.actor.value(self.actor.encoder(step), self.actor.scale.to_unit(action))}

    def objectives(self) -> list[Objective]:
        model = self.actor
        return [
            Objective("model", self.model_loss, [model.encoder, model.dynamics, model.outcome, model.critic]),
            Objective("actor", self.actor_loss, [model.actor]),
        ]

    def unroll(self, batch: TensorDict) -> list[Tensor]:
        """Each row's latent state z, its action in [-1, 1], the predicted z', and its weight rho^t.

        z is the encoded observation at the start of a sequence or an episode, and else the last z'.
        """
        model, restart = self.actor, batch["restart"]
        encoded, action = model.encode(batch), model.scale.to_unit(batch["action"]).clamp(-1, 1)
        predicted, weight, steps = encoded[:, 0], batch["weight"][:, 0], []
        for t in range(self.horizon):
            z = torch.where(restart[:, t], encoded[:, t], predicted)
            weight = torch.where(restart[:, t], 1, self.rho * weight)
            predicted = model.step(z, action[:, t])
            steps.append((z, action[:, t], predicted, weight * batch["weight"][:, t]))
        return [torch.stack(column, 1) for column in zip(*steps, strict=True)]

    def model_loss(self, batch: TensorDict) -> Loss:
        """z' towards h(s'), the reward towards r, and Q towards r + discount min Q'(h(s'), p(h(s')))."""
        model, reward = self.actor, batch["next", "reward"]
        with torch.no_grad(), self._without_dropout:
            next_z = model.encode(batch["next"])
            next_q = self.target(next_z, model.scale.to_unit(model.prior(next_z).sample()))
            pair = torch.rand(self.critics, device=next_q.device).argsort()[:2]
            target = self.head.target(reward, self.discount(batch), next_q[pair])
        z, action, predicted, weight = self.unroll(batch)
        rewards, ending = model.outcome(z, action).split(self.head.size, -1)
        value_loss, td_error = self.head.loss(model.critic(z, action), target)
        ending, terminated = ending.squeeze(-1), batch["next", "terminated"].squeeze(-1).to(ending.dtype)
        terms = {
            "consistency": (predicted - next_z).square().mean(-1),
            "reward": self.head.loss(rewards[None], reward)[0][0],
            "critic": value_loss.mean(0),
            "termination": F.binary_cross_entropy_with_logits(ending, terminated, reduction="none"),
        }
        coefs = (self.consistency_coef, self.reward_coef, self.value_coef, 1.0)
        losses = {f"{name}_loss": weighted_mean(term, weight) for name, term in terms.items()}
        loss = torch.stack([coef * term for coef, term in zip(coefs, losses.values(), strict=True)]).sum()
        return loss, losses | {"value": target, "td_error": td_error}

    def actor_loss(self, batch: TensorDict) -> Loss:
        """The prior towards a high Q(z, a) / scale and a high entropy, on the unrolled states."""
        model = self.actor
        with torch.no_grad():
            z, _, _, weight = self.unroll(batch)
        action, log_prob = model.prior(z).sample_with_log_prob()
        with self._without_dropout:
            value = model.value(z, action := model.scale.to_unit(action))
        scale = self.return_scale(value[:, 0])
        loss = self.entropy_coef * action.shape[-1] * log_prob - value / scale
        return weighted_mean(loss, weight), {"entropy": -log_prob, "scale": scale}


class _Model(nn.Module):
    """The networks. As an actor it is the policy prior. Within it, actions are in [-1, 1]."""

    def __init__(self, networks: Networks, agent: TDMPC2) -> None:
        super().__init__()
        self.squash, self.head = TanhGaussianHead(networks.spec.action), agent.head
        self.scale, latent, features = self.squash.scale, agent.latent, networks.encoder()
        both, bins = latent + networks.spec.action.size, agent.head.size
        body = networks.latent(features.size, latent, hidden=agent.encoder_hidden)
        self.encoder = nn.Sequential(features, body, SimNorm(latent))
        self.dynamics = nn.ModuleList([networks.latent(both, latent), SimNorm(latent)])
        self.outcome = networks.latent(both, bins + 1, gain=0)  # The reward, and the logit of a termination.
        self.critic = networks.latent(both, bins, critic=True, copies=agent.critics, gain=0)
        self.actor = networks.latent(latent, self.squash.size, gain=0.1)

    def encode(self, batch: TensorDict) -> Tensor:
        return self.encoder(batch.flatten()).unflatten(0, batch.shape)

    def step(self, z: Tensor, action: Tensor) -> Tensor:
        body, norm = self.dynamics
        return norm(body(z, action))

    def value(self, z: Tensor, action: Tensor) -> Tensor:
        return self.head.value(self.critic(z, action)).mean(0)

    def prior(self, z: Tensor) -> Any:
        return self.squash(self.actor(z))

    def forward(self, step: Step) -> Any:
        return self.prior(self.encoder(step))


class _Planner(_Model, StatefulActor):
    """Acts by planning. Its state is the rest of its last plan, from which the next one starts."""

    def __init__(self, networks: Networks, agent: TDMPC2) -> None:
        super().__init__(networks, agent)
        assert agent.make_planner
        self.shape, self.gamma = (agent.horizon, networks.spec.action.size), agent.gamma
        self.planner, self.state_size = agent.make_planner(*self.shape), agent.horizon * self.shape[1]

    def act(self, step: Step, *, explore: bool) -> Decision:
        z, warm = self.encoder(step)[:, None], step["actor_state"].unflatten(1, self.shape)
        value, propose = functools.partial(self.returns, z), functools.partial(self.propose, z)
        mean, std = self.planner(value, propose, warm, explore=explore)
        action = mean[:, 0] + std[:, 0] * torch.randn_like(std[:, 0]) if explore else mean[:, 0]
        return Decision(self.scale.to_env(action.clamp(-1, 1)), F.pad(mean[:, 1:], (0, 0, 0, 1)).flatten(1))

    def propose(self, z: Tensor, noise: Tensor) -> Tensor:
        """The prior's plans."""
        z = z.expand(-1, noise.shape[1], -1)
        actions: list[Tensor] = []
        for draw in noise.unbind(2):
            z = self.step(z, actions[-1]) if actions else z
            actions.append(self.scale.to_unit(self.prior(z).sample(draw)))
        return torch.stack(actions, 2)

    def returns(self, z: Tensor, plans: Tensor) -> Tensor:
        """The sum over t of gamma^t R(z_t, a_t), then gamma^H Q(z_H, p(z_H)), up to any termination."""
        z, total = z.expand(-1, plans.shape[1], -1), plans.new_zeros(plans.shape[:2])
        discount = torch.ones_like(total)
        for action in plans.unbind(2):
            outcome, z = self.outcome(z, action), self.step(z, action)
            total = total + discount * self.head.value(outcome[..., :-1])
            discount = self.gamma * discount * (outcome[..., -1] <= 0)
        return total + discount * self.value(z, self.scale.to_unit(self.prior(z).mode()))
