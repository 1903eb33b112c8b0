"""Actors and critics, put together from an env's spec and the user's choices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.core import names
from lightning_rl.core.fields import Step
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError
from lightning_rl.needs import Window
from lightning_rl.networks.bodies import MLP, Ensemble
from lightning_rl.networks.distributions import Distribution, Scale
from lightning_rl.networks.encoders import Encoder, default_encoder, is_picture, select
from lightning_rl.networks.frozen import note_if_frozen
from lightning_rl.networks.heads import Head
from lightning_rl.networks.memory import Trunk
from lightning_rl.networks.network import HeadActor, LatentNetwork, Network, RaggedNetworks
from lightning_rl.networks.pretrained import Pretrained
from lightning_rl.plugins import plugin
from lightning_rl.specs import EnvSpec, Key, Space, leaf_name

FEATURES: Key = ("features",)


class Actor(names.RecordsArguments, names.Storable, nn.Module):
    """The base of actors that replace an agent's own, through its argument `actor`.

    A subclass defines `build` and `forward`. One that keeps a state derives from `StatefulActor` too.
    Checkpoints hold its constructor arguments and its `state_dict`.

    Attributes:
        window: The earlier observations and later actions that its `loss` needs with each row.
        normalizes: Whether it standardises observations and actions itself, by its data.
    """

    window: Window | None = None
    normalizes = False

    def build(self, networks: "Networks") -> None:
        """Make the layers for `networks.spec`. The run's seed decides their first weights."""

    def observe(self, chunk: TensorDict, ranks: Ranks) -> None:
        """See each raw `[envs, time]` chunk before it is learnt from, to keep statistics in `Moments`."""

    def forward(self, step: Step) -> Distribution:
        """A distribution over actions in the env's units: `sample()`, `mode()` and what the agent needs."""
        raise NotImplementedError

    def loss(self, batch: Step) -> Tensor:
        """`[rows]`: how badly it predicts each row's `action`. `BC` minimises this."""
        return -self(batch).log_prob(batch["action"])


def _taken(component: names.Component) -> Actor:
    actor = names.instance("actor", component, Actor)
    if not isinstance(actor, Actor):
        raise ConfigError(
            f"actor must be a lightning_rl.Actor, got a {type(actor).__name__}. To replace only "
            "the MLP within the agent's own actor, set network."
        )
    if vars(actor).get("_rl_is_taken"):
        raise ConfigError(f"actor: this {type(actor).__name__} belongs to an agent already. Make a new one.")
    vars(actor)["_rl_is_taken"] = True
    return actor


@dataclasses.dataclass
class Architecture:
    """The user's choices about networks. `RLModule` documents each.

    Attributes:
        for_critics: Which of `critic_network` and `critic_keys` the user has set.
        frozen: The frozen encoders that were made so far, each after what it was made from.
    """

    actor_body: Callable[[int, int], nn.Module]
    critic_body: Callable[[int, int], nn.Module]
    encoders: Mapping[str, names.Component]
    actor_keys: Sequence[str] | None
    critic_keys: Sequence[str] | None
    share_encoder: bool
    memory: names.Component | None
    mlp: Callable[..., nn.Module]
    actor: Actor | None
    for_critics: Sequence[str]
    frozen: list[tuple[object, nn.Module]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(
        cls,
        policy: Mapping[str, Any],
        critic_network: names.Component | None,
        critic_keys: Sequence[str] | None,
        mlp_options: Mapping[str, Mapping[str, Any]],
    ) -> "Architecture":
        """From an agent's arguments, of which `policy` holds those that shape the policy."""

        def module(name: str, component: Any) -> Any:
            return component and names.resolve_component(name, component, nn.Module)

        sizes = {"hidden": policy["hidden"], "activation": module("activation", policy["activation"])}
        actor, critic = (
            functools.partial(MLP, **sizes | dict(mlp_options.get(part, {}))) for part in ("actor", "critic")
        )
        body = module("network", policy["network"])
        for_critics = {"critic_network": critic_network, "critic_keys": critic_keys}
        return cls(
            body or actor,
            module("critic_network", critic_network) or body or critic,
            {key: module("encoders", encoder) for key, encoder in (policy["encoders"] or {}).items()},
            policy["actor_keys"],
            critic_keys,
            policy["share_encoder"],
            module("memory", policy["memory"]),
            actor,
            None if policy["actor"] is None else _taken(policy["actor"]),
            [name for name, given in for_critics.items() if given],
        )


class Networks:
    """Makes an agent's networks, so that they honour its `Architecture`.

    Attributes:
        spec: The env's spaces.
        trunk: What actor and critic share, if anything.
        seen: The leaves of the observation that the actor may see.
        frozen: The user's encoders that are frozen, by leaf. All networks share them.
        has_critic: Whether `critic` has been called.
        actor_needs: What the agent needs of the user's actor, once it has taken that.
    """

    def __init__(self, spec: EnvSpec, architecture: Architecture) -> None:
        self.spec, self._architecture = spec, architecture
        self.actor_needs: Sequence[str] | None = None
        leaves = spec.observations
        self.frozen: dict[Key, nn.Module] = {}
        named = {key: name for name in architecture.encoders for key in select("encoders", leaves, [name])}
        encoders = {key: architecture.encoders[name] for key, name in named.items()}
        self._custom: dict[Key, names.Component] = {
            key: encoder if leaves[key].is_ragged else functools.partial(self._leaf_encoder, key, encoder)
            for key, encoder in encoders.items()
        }
        self._overridden = [name for name in architecture.encoders if name not in named.values()]
        self._honoured: set[str] = set()
        visible = [leaf_name(key) for key in leaves if leaf_name(key) != spec.action_mask]
        public = [name for name in visible if name.partition(".")[0] not in spec.privileged]
        self.seen = select("actor_keys", leaves, architecture.actor_keys or public)
        self._critic = select("critic_keys", leaves, architecture.critic_keys or visible)
        self.trunk, self._observed, self.has_critic = None, self._critic, False
        if spec.choose_from and spec.chosen_leaf not in self.seen:
            raise ConfigError(f"actor_keys must include {spec.choose_from}, which is chosen from.")
        if spec.choose_from and architecture.share_encoder:
            raise ConfigError("share_encoder does not apply with choose_from: each network scores the items.")
        if architecture.share_encoder or architecture.memory:
            if hidden := [leaf_name(key) for key in self.seen if key not in self._critic]:
                raise ConfigError(
                    f"critic_keys: a shared encoder or a memory shows the critic all that the "
                    f"actor sees, so add {', '.join(hidden)}."
                )
            encoder, memory = self._encoder(self.seen), None
            if architecture.memory:
                memory = names.resolve_component("memory", architecture.memory, nn.Module)(encoder.size)
            self.trunk = Trunk(encoder, memory)
            features = {FEATURES: Space("Box", (self.trunk.size,), "float32")}
            privileged = {k: leaf for k, leaf in self._critic.items() if k not in self.seen}
            self.seen, self._critic = features, features | privileged

    def ignored(self, agent: str) -> list[str]:
        """A message for each of the user's choices that has shaped none of the networks so far."""
        unused = (name for name in self._architecture.for_critics if name not in self._honoured)
        return [
            *(f"encoders: a later key covers all of {name}. Put {name} last." for name in self._overridden),
            *(
                f"{name} does not apply to {agent}, which has no critic beside the network that acts. Set "
                f"{'network' if name == 'critic_network' else 'actor_keys'} instead."
                for name in unused
            ),
        ]

    def _leaf_encoder(self, key: Key, make: Any, space: Space) -> nn.Module:
        """The user's encoder for a leaf: a new one, unless it has been made before and is frozen."""
        # Several cameras can share a model too, where its name says what its weights are.
        origin = (make.keywords if getattr(make, "func", None) is Pretrained else key, space)
        encoder = next((made for known, made in self._architecture.frozen if known == origin), None)
        if encoder is None:
            if not note_if_frozen(encoder := make(space)):
                return encoder
            self._architecture.frozen.append((origin, encoder))
        self.frozen[key] = encoder
        return encoder

    def _encoder(
        self, leaves: Mapping[Key, Space], custom: Mapping[Key, names.Component] | None = None
    ) -> Encoder:
        custom = self._custom if custom is None else custom
        if any(leaf.is_ragged for leaf in leaves.values()):
            return plugin(RaggedNetworks).encoder(leaves, custom, self.spec.chosen_leaf)
        return Encoder(leaves, custom)

    def _pointer(self, leaves: Mapping[Key, Space], body: Any, size: int, dueling: bool = False) -> Network:
        # After a memory, which has pooled the items, `leaves` lack them.
        chosen = {key: leaf for key, leaf in self.spec.observations.items() if key == self.spec.chosen_leaf}
        encoder = self._encoder({**leaves, **chosen})
        return plugin(RaggedNetworks).pointer(encoder, body, size, dueling)

    def acting(self, outputs: int) -> Network:
        """A network on what the actor may see."""
        encoder = self._encoder(self.seen)
        return Network(encoder, self._architecture.actor_body(encoder.size, outputs))

    def per_action(self, size: int = 1, *, dueling: bool = False) -> Network:
        """`acting`, with `size` outputs for each Discrete action in turn; with `choose_from`, for each item.

        If `dueling`, as many for the state come first.
        """
        if self.spec.choose_from:
            return self._pointer(self.seen, self._architecture.actor_body, size, dueling)
        return self.acting((self.spec.action.choices[0] + dueling) * size)

    def actor(self, head: Head) -> HeadActor:
        """An actor with the given head."""
        return HeadActor((self.per_action if self.spec.choose_from else self.acting)(head.size), head)

    def given_actor(self, *needs: str) -> Actor | None:
        """The user's `actor`, built for this env, if there is one. An agent that never asks refuses it.

        Args:
            needs: The methods that the agent calls on the actor's distribution, such as `log_prob`. Or
                `loss`, if it calls that method of the actor.
        """
        if (actor := self._architecture.actor) is not None:
            actor.build(self)
            self.actor_needs = needs
        return actor

    def critic(
        self, outputs: int = 1, *, action: bool = False, copies: int = 0, per_action: bool = False
    ) -> Network:
        """A network on what the critic may see.

        Args:
            outputs: The size of its output.
            action: Whether it also reads a Box action.
            copies: If positive, the size of an ensemble of bodies on one encoder.
            per_action: Whether it has that many outputs for each Discrete action, or for each item.
        """

        def body(inputs: int, size: int) -> nn.Module:
            bodies = [self._architecture.critic_body(inputs, size) for _ in range(copies or 1)]
            return Ensemble(bodies) if copies else bodies[0]

        space, self.has_critic = self.spec.action, True
        self._honoured |= {"critic_network", "critic_keys"}
        if per_action and self.spec.choose_from:
            if self.spec.chosen_leaf not in self._observed:
                raise ConfigError(f"critic_keys must include {self.spec.choose_from}, which is chosen from.")
            return self._pointer(self._critic, body, outputs)
        encoder = self._encoder(self._critic)
        inputs = encoder.size + (space.size if action else 0)
        outputs *= space.choices[0] if per_action else 1
        return Network(encoder, body(inputs, outputs), Scale(space) if action else None)

    def encoder(
        self,
        leaves: Mapping[Key, Space] | None = None,
        default: Callable[[Space], nn.Module] = default_encoder,
        images: Callable[[Space], nn.Module] | None = None,
    ) -> Encoder:
        """A module from a step to `[rows, size]` features, with the attribute `size`.

        Args:
            leaves: Those that it reads; by default all that are `seen`.
            default: Makes the encoder of each leaf for which the user has chosen none.
            images: Replaces `default` for images.
        """
        leaves = self.seen if leaves is None else leaves
        plain = ((key, leaf) for key, leaf in leaves.items() if not leaf.is_ragged)
        defaults = {key: images if images and is_picture(leaf) else default for key, leaf in plain}
        return self._encoder(leaves, defaults | self._custom)

    def action_encoder(self) -> Encoder:
        """The same for a step's `action`: one-hot, or as the env gets it and scaled to [-1, 1]."""
        return Encoder(self.spec.actions, self._unit_actions())

    def _unit_actions(self) -> dict[Key, names.Component]:
        return {key: _UnitAction for key, leaf in self.spec.actions.items() if leaf.is_box}

    def latent(
        self,
        inputs: int,
        outputs: int,
        *,
        critic: bool = False,
        copies: int = 0,
        hidden: Sequence[int] | None = None,
        gain: float = 1.0,
    ) -> LatentNetwork:
        """A network on the states of a model, and not on observations.

        Args:
            inputs: The size of its inputs together.
            outputs: The size of its output.
            critic: Whether it has a critic's body, and not the actor's.
            copies: If positive, the size of an ensemble.
            hidden: If set, it is the default MLP with these widths, whatever `network` the user has chosen.
            gain: Multiplies the first weights of its last linear layer.
        """
        if critic and hidden is None:
            self._honoured.add("critic_network")
        make = self._architecture.critic_body if critic else self._architecture.actor_body
        make = make if hidden is None else functools.partial(self._architecture.mlp, hidden=hidden)
        bodies = [make(inputs, outputs) for _ in range(copies or 1)]
        for body in bodies:
            for last in [layer for layer in body.modules() if isinstance(layer, nn.Linear)][-1:]:
                for parameter in last.parameters():
                    parameter.detach().mul_(gain)
        return LatentNetwork(Ensemble(bodies) if copies else bodies[0])

    def separate(
        self,
        outputs: int,
        hidden: Sequence[int] = (64, 64),
        *,
        keys: Sequence[str] | None = None,
        action: bool = False,
        next_observation: bool = False,
    ) -> Network:
        """An MLP with encoders of its own, unless they are frozen. It reads rows whatever the others share.

        Args:
            outputs: The size of its output.
            hidden: The widths of its hidden layers.
            keys: The observation keys that it sees; by default those that critics see.
            action: Whether it also reads the row's `action`, of any space.
            next_observation: Whether it also reads the row's `next.observation`.
        """
        leaves = select("keys", self.spec.observations, keys) if keys else dict(self._observed)
        custom = dict(self._custom)
        if not keys:
            self._honoured.add("critic_keys")
        if next_observation:
            leaves |= {("next", *key): leaf for key, leaf in leaves.items()}
            custom |= {("next", *key): encoder for key, encoder in custom.items()}
        if action:
            leaves |= self.spec.actions
            custom |= self._unit_actions()
        encoder = self._encoder(leaves, custom)
        return Network(encoder, MLP(encoder.size, outputs, hidden))


class _UnitAction(Scale):
    """A Box action as the env gets it, scaled to [-1, 1]."""

    def forward(self, action: Tensor) -> Tensor:
        return self.to_unit(action).clamp(-1, 1) if self.bounded else self.to_unit(action)
