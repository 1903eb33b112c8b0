"""All that acting needs, apart from all that only learning needs."""

import contextlib
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from lightning_rl.core.fields import BEHAVIOUR_LOG_PROB, EXPLORATION, MASK, STATE, Fields, Step, flatten, nest
from lightning_rl.errors import ConfigError
from lightning_rl.networks.actors import Explorer, StatefulActor
from lightning_rl.networks.distributions import Scale
from lightning_rl.networks.heads import CategoricalHead
from lightning_rl.networks.memory import Trunk
from lightning_rl.networks.modes import Mode
from lightning_rl.networks.normalizers import ObservationNormalizer
from lightning_rl.specs import EnvSpec, Key

Behaviour: TypeAlias = Literal["random", "explore", "exploit"]
#: Keys that rows, steps or minibatches have already.
_TAKEN = {"observation", "action", "action_mask", "next", "state", "exploration", "valid", "weight"}
_TAKEN |= {"restart", "steps", "discount", "features", "actor_state", "previous_action", "is_first"}


class BasePolicy(nn.Module):
    """What a collector needs of whatever acts in its envs.

    Attributes:
        spec: The spaces of the rows that it acts on.
        state_size: The size of each env's `state`, which is stored with the rows.
        exploration_size: The size of each env's `exploration` state, if there is one.
    """

    spec: EnvSpec
    state_size: int
    exploration_size: int | None = None

    def stored(self, log_prob: bool = False) -> dict[Key, tuple[int, ...]]:
        """The shapes of the floats that acting adds to each row, if asked with the action's `log_prob`."""
        raise NotImplementedError

    def forward(self, inputs: Fields, behaviour: Behaviour, log_prob: bool = False) -> Fields:
        """Map `observation` and any mask and states to `action`, the next states and any extras."""
        raise NotImplementedError


class Policy(BasePolicy):
    """Raw observations to actions in the env's units. Workers and exports carry only this.

    Args:
        spec: The env's spaces.
        normalizer: Applied to observations first.
        trunk: The shared encoder and memory, if any.
        actor: Maps a step to a distribution, or is a `StatefulActor`.

    Attributes:
        state_size: The size of `state`: the memory's, then for a stateful actor its own, the previous
            action and a 1 once the episode has begun.
        explorer: Samples in place of the distribution, if set.
    """

    def __init__(
        self, spec: EnvSpec, normalizer: ObservationNormalizer, trunk: Trunk | None, actor: nn.Module
    ) -> None:
        super().__init__()
        self.spec, self.normalizer, self.trunk, self.actor = spec, normalizer, trunk, actor
        self._noisy = Mode(actor, training=True, having="explores")
        self.explorer: Explorer | None = None
        leaves = self._actions = spec.actions
        self._state_sizes = [trunk.state_size if trunk else 0]
        self.is_stateful, self.extras = isinstance(actor, StatefulActor), {}
        if isinstance(actor, StatefulActor):
            self._state_sizes += [actor.state_size, *(leaf.size for leaf in leaves.values()), 1]
            self.extras = {(name,): tuple(shape) for name, shape in actor.extras.items()}
            if taken := _TAKEN & actor.extras.keys():
                raise ConfigError(f"extras of {type(actor).__name__}: rows have a key {min(taken)} already.")
        self.state_size = sum(self._state_sizes)
        self._mask_sizes = [] if spec.choose_from else [sum(leaf.choices) for leaf in leaves.values()]
        self._uniform = nn.ModuleList(
            Scale(leaf) if leaf.is_box else CategoricalHead(leaf) for leaf in leaves.values()
        )

    def explore_with(self, explorer: Explorer) -> None:
        """Let an explorer sample the actions."""
        self.explorer, self.exploration_size = explorer, explorer.state_size

    def stored(self, log_prob: bool = False) -> dict[Key, tuple[int, ...]]:
        shapes = self.extras | ({STATE: (self.state_size,)} if self.state_size else {})
        if log_prob and self.is_stateful and BEHAVIOUR_LOG_PROB not in shapes:
            raise ConfigError(
                "In asynchronous or turn-based rollouts, a StatefulActor must give behaviour_log_prob "
                "as an extra."
            )
        return shapes | ({BEHAVIOUR_LOG_PROB: ()} if log_prob else {})

    def read_state(self, state: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """From `[..., state_size]`: the memory's part, and the keys that a stateful actor reads."""
        if not self.is_stateful:
            return state, {}
        memory, own, *actions, begun = state.split(self._state_sizes, -1)
        fields: Fields = {("actor_state",): own, ("is_first",): begun <= 0}
        for (key, leaf), flat in zip(self._actions.items(), actions, strict=True):
            action = flat.reshape((*flat.shape[:-1], *leaf.shape))
            fields[("previous_action", *key[1:])] = action if leaf.is_box else action.long()
        return memory, nest(fields)

    def forward(self, inputs: Fields, behaviour: Behaviour, log_prob: bool = False) -> Fields:
        _, distribution, outputs = self.decide(inputs, behaviour)
        if log_prob and not self.is_stateful:
            outputs[BEHAVIOUR_LOG_PROB] = distribution.log_prob(nest(outputs)["action"])
        return outputs

    def read(self, inputs: Fields) -> tuple[Step, Tensor | None]:
        """The step as the actor gets it, and the next state of any memory."""
        step = nest(inputs)
        step["observation"] = self.normalizer(step)
        memory = inputs.get(STATE)
        if memory is not None and self.is_stateful:
            memory, known = self.read_state(memory)
            step |= known
        if self.trunk is not None:
            step["features"], memory = self.trunk(step, memory)
        return step, memory

    def decide(self, inputs: Fields, behaviour: Behaviour) -> tuple[Step, Any, Fields]:
        """The step as networks read it, the actor's distribution if it made one, and `forward`'s result."""
        outputs: Fields = {}
        distribution = None
        if behaviour == "random":
            outputs = self._random(next(iter(inputs.values())), inputs.get(MASK))
            if not self.state_size:
                return nest(inputs), None, outputs
        step, memory = self.read(inputs)
        if self.is_stateful:
            return step, None, self._decide_with_state(step, memory, behaviour, outputs)
        if behaviour == "exploit":
            outputs = flatten((distribution := self.actor(step)).mode(), ("action",))
        elif behaviour == "explore":
            with self._noisy:
                distribution = self.actor(step)
                if self.explorer is None:
                    action = distribution.sample()
                else:
                    action, outputs[EXPLORATION] = self.explorer(distribution, inputs[EXPLORATION])
            outputs |= flatten(action, ("action",))
        if memory is not None:
            outputs[STATE] = memory
        return step, distribution, outputs

    def _decide_with_state(
        self, step: Step, memory: Tensor | None, behaviour: Behaviour, random: Fields
    ) -> Fields:
        actor: Any = self.actor
        with contextlib.nullcontext() if behaviour == "exploit" else self._noisy:
            action, own, extras = actor.act(step, explore=behaviour != "exploit")
        like, outputs = step["actor_state"], flatten(extras)
        found = {key: tuple(value.shape[1:]) for key, value in (outputs | {STATE: own}).items()}
        if found != (declared := self.extras | {STATE: (actor.state_size,)}):
            shapes = ({key[0]: shape for key, shape in each.items()} for each in (found, declared))
            raise ConfigError(
                "{}.act gave the shapes {} for a row, but its state_size and extras declare {}.".format(
                    type(actor).__name__, *shapes
                )
            )
        outputs |= random or flatten(action, ("action",))
        taken = (outputs[key].reshape(-1, leaf.size).to(like.dtype) for key, leaf in self._actions.items())
        parts = [
            *([] if memory is None else [memory]),
            own,
            *taken,
            torch.ones_like(step["is_first"]).to(like.dtype),
        ]
        return outputs | {STATE: torch.cat(parts, -1)}

    def _random(self, like: Tensor, mask: Tensor | None) -> Fields:
        if self.spec.choose_from and mask is not None:
            return {("action",): self._uniform[0](torch.rand(mask.shape, device=mask.device), mask).mode()}
        masks = [None] * len(self._uniform) if mask is None else mask.split(self._mask_sizes, -1)
        actions: Fields = {}
        part: Any
        for key, part, legal in zip(self._actions, self._uniform, masks, strict=True):
            if isinstance(part, Scale):
                unit = part.centre.new_empty(len(like), len(part.centre)).uniform_(-1, 1)
                actions[key] = part.to_env(unit)
            else:  # The best of random scores is a uniform choice.
                actions[key] = part(torch.rand(len(like), part.size, device=like.device), legal).mode()
        return actions
