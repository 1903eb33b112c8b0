"""Discounted sums along the time axis of `[envs, time, 1]` tensors."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.core.aliases import StateDict
from lightning_rl.core.fields import DONE, REWARD, VALID, padding, real_rows
from lightning_rl.errors import shape_error
from lightning_rl.postproc.chain import Postproc


def discounted_sum(values: Tensor, factors: Tensor) -> Tensor:
    """Solve `y[t] = values[t] + factors[t] * y[t + 1]`, with `y = 0` beyond the last step.

    Each pass doubles the span that has been summed, so 2,048 steps take 11 passes.
    """
    total, factors = values.clone(), factors.clone()
    span = 1
    while span < values.shape[1]:
        total[:, :-span] += factors[:, :-span] * total[:, span:]
        factors[:, :-span] = factors[:, :-span] * factors[:, span:]
        span *= 2
    return total


def _check_steps(function: str, **tensors: Tensor) -> None:
    shape = tensors["reward"].shape
    # With two axes, nothing tells `[time, 1]` from `[envs, time]`.
    if len(shape) != 3 or any(tensor.shape != shape for tensor in tensors.values()):
        raise shape_error(f"{function} takes tensors of one shape, [envs, time, 1]", **tensors)


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016).

    delta[t] = reward[t] + gamma (1 - terminated[t]) next_value[t] - value[t]
    advantage[t] = delta[t] + gamma gae_lambda (1 - done[t]) advantage[t + 1]

    All tensors, and the result, are `[envs, time, 1]`.
    """
    _check_steps("gae", reward=reward, value=value, next_value=next_value, terminated=terminated, done=done)
    delta = reward + gamma * next_value.masked_fill(terminated, 0) - value
    return discounted_sum(delta, torch.full_like(delta, gamma * gae_lambda).masked_fill(done, 0))


def lambda_returns(
    reward: Tensor, next_value: Tensor, discount: Tensor, lam: float, cut: Tensor | None = None
) -> Tensor:
    """R[t] = reward[t] + discount[t] ((1 - lam) next_value[t] + lam R[t + 1]).

    At the last step, and where `cut` is true, it is reward[t] + discount[t] next_value[t]. All tensors,
    and the result, are `[sequences, time, 1]`.
    """
    cuts = {} if cut is None else {"cut": cut}
    _check_steps("lambda_returns", reward=reward, next_value=next_value, discount=discount, **cuts)
    onward = torch.full_like(reward, lam) if cut is None else lam * (~cut).to(reward.dtype)
    onward[:, -1] = 0
    return discounted_sum(reward + discount * (1 - onward) * next_value, discount * onward)


def vtrace(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    done: Tensor,
    ratio: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Advantages and value targets from the steps of another policy (Espeholt et al., 2018).

    With `ratio` the present over the behaviour probability of each action, rho = min(ratio, 1), and
    delta as in `gae`:

        advantage[t] = delta[t] + gamma gae_lambda (1 - done[t]) rho[t + 1] advantage[t + 1]
        target[t] = value[t] + rho[t] advantage[t]

    At a ratio of 1 this is `gae`. All tensors are `[envs, time, 1]`.
    """
    ends = {"terminated": terminated, "done": done}
    _check_steps("vtrace", reward=reward, value=value, next_value=next_value, **ends, ratio=ratio)
    rho = ratio.clamp(max=1)
    delta = reward + gamma * next_value.masked_fill(terminated, 0) - value
    advantage = discounted_sum(delta, (gamma * gae_lambda * rho.roll(-1, 1)).masked_fill(done, 0))
    return advantage, value + rho * advantage


class RunningReturn(Postproc):
    """Shows `observe` each env's discounted reward so far, which sets the scale of rewards.

    `rewards` gives a chunk's rewards, if they are not its own.
    """

    def __init__(
        self,
        gamma: float,
        observe: Callable[[Tensor], None],
        rewards: Callable[[TensorDict], Tensor] | None = None,
    ) -> None:
        self.gamma, self.observe, self.rewards = gamma, observe, rewards
        self.carry: Tensor | None = None

    def __call__(self, chunk: TensorDict) -> TensorDict:
        reward, done = (self.rewards(chunk) if self.rewards else chunk[REWARD]).clone(), chunk[DONE]
        factors = torch.full_like(reward, self.gamma)
        if VALID[0] in chunk.keys():  # noqa: SIM118
            reward, factors = reward.masked_fill(padding(chunk), 0), factors.masked_fill(padding(chunk), 1)
        if self.carry is not None:
            reward[:, 0] += factors[:, 0] * self.carry.to(reward)
        factors = factors.masked_fill(done.roll(1, 1), 0)
        returns = discounted_sum(reward.flip(1), factors.flip(1)).flip(1)
        self.carry = returns[:, -1].masked_fill(done[:, -1], 0)
        self.observe(real_rows(chunk, returns).squeeze(-1))
        return chunk

    def cut(self, envs: Tensor) -> None:
        if self.carry is not None:
            self.carry[envs] = 0

    def state_dict(self) -> StateDict:
        return {"carry": self.carry}

    def load_state_dict(self, state: StateDict) -> None:
        self.carry = state["carry"]
