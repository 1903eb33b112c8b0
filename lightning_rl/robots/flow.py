"""Flow matching (Lipman et al., 2023) over chunks of actions, as in Diffusion Policy (Chi et al., 2023)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl import (
    Actor,
    Average,
    ConfigError,
    Decision,
    KeypointCNN,
    Moments,
    Networks,
    ObservationNormalizer,
    Ranks,
    StatefulActor,
    Step,
    Window,
    check_int,
    check_range,
)

_FREQUENCIES = 4
#: An observation whose variance is below this counts as constant, and is not scaled up.
_CONSTANT = 1e-10
#: Statistics go on moving during updates until they are of this many rows.
_ENOUGH_ROWS = 1000
#: The least deviation of an action, as a share of its range.
_LEAST_SPREAD = 0.005
#: How many chunks a deterministic policy compares to find a typical one.
_TYPICAL = 9


class Velocity(nn.Module):
    """v(x, t | features): where a noisy chunk `x` is heading at the time `t`, between 0 and 1."""

    def __init__(self, networks: Networks, history: int, size: int) -> None:
        super().__init__()
        self.encoder = networks.encoder(images=KeypointCNN)
        self.body = networks.latent(history * self.encoder.size + size + 2 * _FREQUENCIES, size)

    def forward(self, features: Tensor, x: Tensor, t: Tensor) -> Tensor:
        angles = torch.cat([t * (math.pi / 2 * 2**octave) for octave in range(_FREQUENCIES)], -1)
        return self.body(features, x, angles.sin(), angles.cos())


class FlowPolicy(Actor, StatefulActor):
    """Turns noise into a chunk of Box actions, executes the first of them, and then looks again.

    It can show every way in which the demonstrations act, where a Gaussian would take their mean. It acts
    with averaged weights. It standardises observations and actions by the data that it has seen before its
    first update, or by the first 1,000 rows if that was less. The agent's `hidden`, `network`, `encoders` and
    `actor_keys` shape its network.

    Args:
        chunk: The actions that it predicts at once.
        execute: How many of them it takes; half if unset.
        history: The observations that it sees, with the present one.
        steps: The Euler steps from noise to actions.
        relative_to: An observation key, such as the joints' positions, whose first numbers are subtracted
            from the actions. It makes actions that are target positions more precise.
        tau: How far the averaged weights move in each update; 1 for no averaging.

    Attributes:
        critic: What `choose_by` was given, if anything.
    """

    normalizes = True
    critic: Any
    low: Tensor
    high: Tensor
    noise: Tensor

    def __init__(
        self,
        chunk: int = 16,
        execute: int | None = None,
        history: int = 2,
        steps: int = 10,
        relative_to: str | None = None,
        tau: float = 0.001,
    ) -> None:
        super().__init__()
        self.window = Window(history, chunk)
        self.chunk, self.history = self.window.chunk, self.window.history
        self.execute = math.ceil(chunk / 2) if execute is None else check_int("execute", execute)
        if self.execute > chunk:
            raise ConfigError(f"execute={execute} exceeds chunk={chunk}, the actions that are predicted.")
        self.steps, self.tau = check_int("steps", steps), check_range("tau", tau, 1e-9, 1)
        self.relative_to = relative_to

    def build(self, networks: Networks) -> None:
        if not (space := networks.spec.action).is_box:
            raise ConfigError(
                f"actor: FlowPolicy needs Box actions, but they are {space}. If a log's whole numbers are "
                "quantities, give a Box as action_space."
            )
        if networks.trunk:
            raise ConfigError("memory and share_encoder do not apply to a FlowPolicy. Set its history.")
        self._shape, self._size = space.shape, space.size
        self._origin = self.relative_to and self._key_of(self.relative_to, networks)
        for name, bound in zip(("low", "high"), np.clip(space.bounds(), -1e30, 1e30), strict=True):
            self.register_buffer(name, torch.tensor(bound.ravel(), dtype=torch.get_default_dtype()), False)
        self.observations = ObservationNormalizer(networks.seen, integers=True)
        self.actions = Moments((self.chunk, space.size))
        self.network = Velocity(networks, self.history, self.chunk * space.size)
        self.average = Average(self.network, self.tau)
        self.choose_by(None, 1)
        # Earlier features, the actions that are left of a chunk, and how many those are.
        self._sizes = [(self.history - 1) * self.network.encoder.size, self.chunk * space.size, 1]
        self.state_size = sum(self._sizes)

    def choose_by(self, critic: nn.Module | None, samples: int) -> None:
        """From now on, take the best of several chunks by a critic like that of `QChunking`."""
        noise = np.random.RandomState(0).normal(size=(_TYPICAL - 1 + samples, self.chunk * self._size))
        noise[0], self.critic = 0, critic
        self.register_buffer("noise", torch.tensor(noise, dtype=torch.get_default_dtype()), persistent=False)

    def get_extra_state(self) -> dict[str, Any]:
        return {"relative_to": self.relative_to}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state["relative_to"] != self.relative_to:
            raise ConfigError(
                f"actor: the saved weights were learnt with relative_to={state['relative_to']}."
            )

    def _key_of(self, name: str, networks: Networks) -> tuple[str, ...]:
        leaves = networks.spec.observations.items()
        fitting = {
            ".".join(key[1:]) or key[0]: key
            for key, leaf in leaves
            if leaf.is_box and not leaf.is_image and leaf.size >= self._size
        }
        if name not in fitting:
            raise ConfigError(
                f"relative_to={name} must name an observation with at least the action's {self._size} "
                f"numbers. Those are: {', '.join(fitting) or 'none'}."
            )
        return fitting[name]

    # Units.

    def observe(self, chunk: TensorDict, ranks: Ranks) -> None:
        if self.actions.count >= _ENOUGH_ROWS and self.average.steps:  # What it has learnt is in these units.
            return
        done = chunk["next", "done"][..., 0]
        valid = chunk.get("valid", torch.ones_like(chunk["next", "done"]))[..., 0]
        time = torch.arange(done.shape[1], device=done.device)
        last = torch.where(done, time, time[-1]).flip(1).cummin(1).values.flip(1)
        ahead = (time[:, None] + torch.arange(self.chunk, device=done.device)).minimum(last[..., None])
        actions = chunk["action"][torch.arange(len(done), device=done.device)[:, None, None], ahead]
        rows = chunk.select("observation", strict=False)[valid]
        self.actions.observe(self._relative(rows, actions[valid]))
        self.actions.commit(ranks)
        span = self.high - self.low
        self.actions.scale.clamp_(max=1 / (_LEAST_SPREAD * torch.where(span < 1e29, span, 0)))
        self.observations.observe(rows)
        self.observations.commit(ranks)
        for moments in self.observations.by_key.values():
            moments.clip = 100.0  # Since they stay as they are, they must allow for new places.
            moments.scale.masked_fill_((moments.variance < _CONSTANT).to(moments.scale.device), 1)

    def _offset(self, step: Step) -> Tensor | float:
        if not self._origin:
            return 0.0
        for name in self._origin:
            step = step[name]
        return step.reshape(-1, 1, math.prod(step.shape[1:]))[..., : self._size]

    def _relative(self, step: Step, actions: Tensor) -> Tensor:
        return actions.reshape(*actions.shape[:2], self._size) - self._offset(step)

    def standardized(self, step: Step, actions: Tensor) -> Tensor:
        """The first actions of each row's chunk, `[rows, count, ...]`, as its networks read them."""
        count = actions.shape[1]
        return (self._relative(step, actions) - self.actions.shift[:count]) * self.actions.scale[:count]

    def encode(self, encoder: nn.Module, steps: Sequence[Step]) -> Tensor:
        """`[rows, features]` of raw steps, side by side."""
        return torch.cat([encoder({"observation": self.observations(step)}) for step in steps], -1)

    def history_of(self, step: Step) -> list[Step]:
        """A minibatch's steps, or those of its `next`, oldest first."""
        return [*(step["before", str(back)] for back in range(self.history - 1, 0, -1)), step]

    # Learning and acting.

    def forward(self, step: Step) -> Any:
        raise ConfigError(
            "actor: a FlowPolicy has no distribution that this agent could use. Use BC or QChunking."
        )

    def loss(self, batch: Step) -> Tensor:
        """|v((1 - t) z + t a, t) - (a - z)|^2, for noise z and the actions a that lie within the episode.

        Without gradients, as in validation, it is that of the averaged weights.
        """
        network: Any = self.network if torch.is_grad_enabled() else self.average.network
        actions, valid = self.standardized(batch, batch["chunk", "action"]), batch["chunk", "valid"]
        features, noise = self.encode(network.encoder, self.history_of(batch)), torch.randn_like(actions)
        t = torch.rand_like(actions[:, :1, :1])
        velocity = network(features, torch.lerp(noise, actions, t).flatten(1), t[:, 0])
        errors = (velocity.view_as(actions) - (actions - noise)).square()
        return (errors * valid).mean((1, 2))

    def sample(self, features: Tensor, noise: Tensor) -> Tensor:
        """Standardised `[rows, samples, execute, size]` chunks from `[rows, samples, chunk * size]` noise."""
        x, features = noise, features[:, None].expand(-1, noise.shape[1], -1)
        for number in range(self.steps):
            x = x + self.average(features, x, torch.full_like(x[..., :1], number / self.steps)) / self.steps
        return x.unflatten(-1, (self.chunk, self._size))[:, :, : self.execute]

    def choose(self, step: Step, chunks: Tensor) -> Tensor:
        """The best of each row's samples, or without a critic the first, in the env's units and bounds."""
        shift, scale = self.actions.shift[: self.execute], self.actions.scale[: self.execute]
        offset = self._offset(step)
        shift = shift + (offset[:, None] if isinstance(offset, Tensor) else offset)
        actions = (chunks / scale + shift).maximum(self.low).minimum(self.high)
        if self.critic is None:
            return actions[:, 0]
        features = self.encode(self.critic.encoder, [step])
        return _best(actions, self.critic(features, (actions - shift) * scale).mean(0))[:, 0]

    def act(self, step: Step, *, explore: bool) -> Decision:
        earlier, queue, left = step["actor_state"].split(self._sizes, -1)
        encoder: Any = self.average.network.encoder
        features = self.encode(encoder, [step]).to(queue.dtype)
        first = features.repeat(1, self.history)
        history = torch.where(step["is_first"], first, torch.cat([earlier, features], -1))
        noise = self.noise.expand(queue.shape[0], -1, -1)
        noise = torch.randn_like(noise[:, _TYPICAL - 1 :]) if explore else noise
        is_due = left < 0.5
        # A traced graph cannot look at values, so it plans at every step.
        if torch.compiler.is_compiling() or type(is_due) is not Tensor or is_due.any():
            chunks = self.sample(history, noise)
            if not explore:
                chunks = torch.cat([_typical(chunks[:, :_TYPICAL]), chunks[:, _TYPICAL:]], 1)
            planned = F.pad(self.choose(step, chunks), (0, 0, 0, self.chunk - self.execute))
            queue = torch.where(is_due, planned.flatten(1), queue)
        left = torch.where(is_due, self.execute, left) - 1
        now, later = queue[:, : self._size], queue[:, self._size :]
        state = torch.cat([history[:, features.shape[1] :], later, torch.zeros_like(now), left], -1)
        return Decision(now.reshape(-1, *self._shape), state)


def _best(chunks: Tensor, scores: Tensor) -> Tensor:
    """`[rows, 1, ...]`: each row's chunk with the highest of the `[rows, samples]` scores."""
    return chunks.gather(1, scores.argmax(1)[:, None, None, None].expand(-1, 1, *chunks.shape[2:]))


def _typical(chunks: Tensor) -> Tensor:
    """The chunk that is closest to its three nearest. That from zero noise may lie between two modes."""
    distances = (chunks[:, None] - chunks[:, :, None]).square().sum((3, 4))
    return _best(chunks, -distances.topk(4, largest=False).values.sum(2))
