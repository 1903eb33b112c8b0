"""The LightningModule that every agent subclasses: its options, networks, losses and actions."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_rl.checkpoint import arguments, io, limits
from lightning_rl.checkpoint.format import upgrade
from lightning_rl.core import names
from lightning_rl.core.aliases import ActingState, ActionMask, Observation, PlayerName
from lightning_rl.core.fields import DISCOUNT, REWARD, TERMINATED, Step
from lightning_rl.core.seeds import derive
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError, check_int, check_range
from lightning_rl.needs import Needs, Window
from lightning_rl.networks.blocks import blocks
from lightning_rl.networks.builder import Networks
from lightning_rl.networks.normalizers import RewardNormalizer
from lightning_rl.networks.target import Target, Updater, updaters
from lightning_rl.policy.policy import Policy
from lightning_rl.schedules import Schedule, Scheduled
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer.agent import AgentInternals, agent_internals
from lightning_rl.trainer.data import build_from, data_internals
from lightning_rl.trainer.extensions import Extensions
from lightning_rl.trainer.hooks import TrainerHooks
from lightning_rl.trainer.reserved import ReservesNames
from lightning_rl.update.objective import Objective
from lightning_rl.update.preparing import prepare

Agent = TypeVar("Agent", bound="RLModule")
_RESERVED = ("policy", "lr", "frames", "spec", "is_warm", "extensions", "arguments", "policy_arguments")
_RESERVED_PARTS = ("reward_normalizer", "trunk_target", "teammates", "role_team", "role_agents")


class RLModule(names.RecordsArguments, ReservesNames, TrainerHooks, reserved=_RESERVED + _RESERVED_PARTS):
    """The base of all agents. A subclass defines `build` and `objectives`.

    Backward passes, all-reduces, clipping, optimizer steps, target updates, precision, compilation,
    logging and checkpoints come with it. A subclass may use any attribute name but those of the methods here,
    of the attributes below from `is_warm` on, and `arguments`, `trunk_target` and `teammates`.

    Args:
        gamma: The discount for each step.
        lr: The learning rate: a number, a schedule such as `{start: 1e-3, end: 0}`, or a function
            of frames.
        lr_by_part: Rates that replace `lr` for the `actor`, the `critic` or the `encoder`s, or for
            any attribute or objective of the agent, by its name.
        optimizer: The optimizer's class, or its name in `torch.optim`, or `{class: name, ...}`.
        max_grad_norm: The limit of each objective's gradient norm.
        n_step: Off-policy: how many steps of reward a target sums before it bootstraps.
        normalize_observations: Standardise floating-point observations by running statistics; with `all`,
            Boxes of integers too, other than images.
        normalize_rewards: Divide rewards by the running standard deviation of the return; with `bounded`,
            by more where that keeps every return so far between -5 and 5.
        actor: Replaces the agent's own actor: an `Actor`, its name, or `{class: name, ...}`.
        hidden: The widths of the default MLP's hidden layers.
        activation: The default MLP's activation: a class, or its name in `torch.nn`.
        network: Replaces the MLP. It is built as `network(in_features, out_features)`.
        critic_network: Replaces `network` in critics.
        encoders: Replaces the encoders of observation keys. Each is built as `encoder(space)`. All
            networks share one that is frozen when it is made, such as `Pretrained`. Where keys overlap,
            the later one wins.
        actor_keys: The observation keys that the actor sees; all if unset.
        critic_keys: The observation keys that critics see; all if unset.
        share_encoder: Give actor and critic one encoder, which the first objective trains.
        memory: A recurrent cell after a shared encoder: `GRU`, `LSTM`, `Attention` or your own.
        sequence_length: With a memory: the steps that gradients flow through.
        burn_in: With a memory, off-policy: the steps before them, which only refresh the state.
        central_critic: With several agents: critics also see the env's `state()`, or else all observations.
        agent_index: With several agents: tell each which of its role's agents it is.
        by_role: With several agents: the roles that have an optimizer and a clipping limit of their own, each
            with any of `optimizer`, `lr` and `max_grad_norm`, as in `{scout: {lr: 1e-3}}`.
        extensions: Parts that join the agent, such as `RND()`: each an `Extension`, its name, or
            `{class: name, ...}`.
        init_from: A checkpoint of any agent, whose policy and normalisers this one starts from. It also
            gives the arguments that shape the policy, where they are unset.
        gradient_backend: Takes each loss to its optimizer step: a `GradientBackend`, or its name.
        activation_checkpointing: Save memory by computing activations again in the backward pass.
        compile: Compile the whole update and the acting step. It needs a C++ compiler.

    Attributes:
        on_policy: Whether the agent learns from each rollout once rather than from replay.
        data_defaults: Its values for `RLDataModule` arguments that the user leaves unset.
        mlp_options: Its further arguments for the default `MLP` of the `actor` and of the `critic`.
        export_arguments: Those that an export replaces, where no file could act as the agent does.
        warm_normalizer_frames: The observation statistics of `init_from` count as at least this many frames.
        is_warm: Whether it started from another policy, which then acts in place of a random warm-up.
        frames: The frames that it has been trained for.
        spec: The spaces of the env that it was built for.
        lr: The learning rate, as a `Scheduled`.
        policy: All that acting needs: the normaliser, any shared encoder and memory, and the actor.
        policy_arguments: The arguments that shape the policy, with those that `init_from` has given.
        reward_normalizer: Has the `scale` of rewards, with `normalize_rewards`.
        extensions: Its extensions, in order.
    """

    on_policy: ClassVar[bool] = False
    data_defaults: ClassVar[Mapping[str, float]] = {}
    mlp_options: Mapping[str, Mapping[str, Any]] = {}
    export_arguments: ClassVar[Mapping[str, Any]] = {}
    warm_normalizer_frames: ClassVar[int] = 1_000_000
    is_warm: bool
    frames: int
    spec: EnvSpec | None
    lr: Scheduled
    policy: Policy
    policy_arguments: dict[str, Any]
    reward_normalizer: RewardNormalizer | None
    extensions: Extensions
    trunk_target: Target | None

    def __init__(
        self,
        *,
        gamma: float = 0.99,
        lr: Schedule = 3e-4,
        lr_by_part: dict[str, Schedule] | None = None,
        optimizer: names.Component = "Adam",
        max_grad_norm: float | None = None,
        n_step: int = 1,
        normalize_observations: bool | Literal["all"] = False,
        normalize_rewards: bool | Literal["bounded"] = False,
        actor: names.Component | None = None,
        hidden: Sequence[int] = (256, 256),
        activation: names.Component = "ReLU",
        network: names.Component | None = None,
        critic_network: names.Component | None = None,
        encoders: dict[str, names.Component] | None = None,
        actor_keys: Sequence[str] | None = None,
        critic_keys: Sequence[str] | None = None,
        share_encoder: bool = False,
        memory: names.Component | None = None,
        sequence_length: int = 16,
        burn_in: int = 8,
        central_critic: bool = False,
        agent_index: bool = False,
        by_role: dict | None = None,
        extensions: Sequence[names.Component] = (),
        init_from: str | None = None,
        gradient_backend: names.Component = "GradientBackend",
        activation_checkpointing: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.gamma, self.n_step = check_range("gamma", gamma, 0, 1), check_int("n_step", n_step)
        if self.on_policy and self.n_step > 1:
            raise ConfigError(f"n_step does not apply to {type(self).__name__}, which is on-policy.")
        self.max_grad_norm = (max_grad_norm and check_range("max_grad_norm", max_grad_norm, 0)) or None
        for_groups = {"central_critic": central_critic, "agent_index": agent_index, "by_role": by_role}
        self._rl_internals = AgentInternals(self, locals(), for_groups, RLModule.load_from_checkpoint)

    # What an algorithm defines.

    def needs(self) -> Needs:
        """What the agent asks of its data. Change a field of `super().needs()` with `dataclasses.replace`."""
        window = getattr(self._rl_internals.architecture.actor, "window", None)
        return Needs(
            type(self).__name__,
            self.on_policy,
            sequences=self._rl_internals.sequences,
            n_step=self.n_step,
            next_features=not self.on_policy,
            data_defaults=self.data_defaults,
            global_state=self._rl_internals.for_groups["central_critic"],
            window=window if isinstance(window, Window) else None,
        )

    def build(self, networks: Networks) -> nn.Module:
        """Make the networks, keep them as attributes, and return the actor.

        The actor maps a step to a distribution with `sample` and `mode`, or is a `StatefulActor`. It
        becomes `self.actor`.
        """
        raise NotImplementedError

    def objectives(self) -> Sequence[Objective]:
        """What to minimise, in the order of one update."""
        raise NotImplementedError

    def annotate(self, chunk: TensorDict) -> TensorDict:
        """On-policy: add what the losses need, such as advantages, to a raw `[envs, time]` chunk."""
        return chunk

    def estimates(self, step: Step, action: Any) -> dict[str, Tensor]:
        """What `predict` gives beside the chosen `action`: a `value` or `q`, in the units of the losses."""
        return {}

    def reconfigure(self, changed: Collection[str]) -> None:
        """Called once a checkpoint's weights are loaded, with the arguments that differ from its own.

        Apply or refuse those whose effect the weights have overwritten, such as a parameter's first value.
        """

    # What it can use.

    @property
    def actor(self) -> Any:
        """What `build` returned."""
        return self.policy.actor

    @actor.setter
    def actor(self, _: object) -> None:
        # A module never gets here, since torch takes it first. Building checks that it is the actor.
        raise self._rl_refusal("actor")

    def warm_default(self, name: str, value: Any, default: Any) -> Any:
        """In a constructor: `default` if there is an `init_from` and the argument is unset, else `value`."""
        if warm_start := self._rl_internals.warm_start:
            value = warm_start.default(self, name, value, default)
            self._rl_internals.note_settings({name: value})
        return value

    def refuse(self, *arguments: str, why: str) -> None:
        """In a constructor: raise if one of these arguments is set. `why` goes on from "which"."""
        self._rl_internals.refused |= {*arguments}
        for name in arguments:
            if not names.is_default(type(self), name, self._rl_internals.settings[name]):
                raise ConfigError(f"{name} does not apply to {type(self).__name__}, which {why}.")

    def prepare(self, batch: TensorDict, *, with_next: bool = True) -> TensorDict:
        """Raw rows as a loss gets them: normalised, and with any shared encoder's `features`.

        Without `with_next`, those are not made for the next observation.
        """
        target: Any = self.trunk_target and self.trunk_target.network
        parts = (self.policy, self.reward_normalizer, target, self._rl_internals.needs.sequences)
        return prepare(batch, *parts, self._rl_internals.frozen, with_next=with_next)

    def in_microbatches(
        self, function: Callable[[TensorDict], tuple[Tensor, ...]], rows: TensorDict
    ) -> tuple[Tensor, ...]:
        """In `annotate`: `function(rows)`, computed in pieces, which `microbatch_size` limits if it is set.

        It must give a tuple of `[rows, ...]` tensors.
        """
        return self._rl_internals.in_microbatches(function, rows)

    def discount(self, batch: TensorDict) -> Tensor:
        """`[rows, 1]`: what the value of `next.observation` counts for; 0 after a termination."""
        going = (~batch[TERMINATED]).to(batch[REWARD].dtype)
        return going * batch.get(DISCOUNT, self.gamma)

    def act(
        self,
        observation: Observation,
        *,
        deterministic: bool = True,
        action_mask: ActionMask = None,
        state: dict[str, Any] | None = None,
        player: PlayerName = None,
    ) -> Any:
        """The action for `env.step`, given one raw observation. What was text in a table is text here.

        In a parallel env, observations, masks and actions are dictionaries by agent. The result leaves out
        the agents that fixed `players` had in training.

        Args:
            observation: As the env returns it.
            deterministic: If false, explore as in training.
            action_mask: The legal actions, if the env reports them in `info`.
            state: For an agent with a memory or a state: a dictionary, empty at the start of an
                episode, in which the agent keeps it.
            player: With several agents: the one whose observation this is.
        """
        if self.role_team and self.spec:
            return self.role_team.act(observation, player, deterministic, action_mask, state)
        inference, observation = self._rl_internals.playing(observation, player)
        return inference.act(observation, deterministic, action_mask, state)

    def forward(
        self,
        observations: Observation,
        *,
        deterministic: bool = True,
        action_mask: ActionMask = None,
        state: ActingState = None,
        player: PlayerName = None,
    ) -> Any:
        """The actions for a batch of raw observations, as tensors in the env's own nesting and units.

        Args:
            observations: `[rows, ...]` tensors or arrays, nested as the space is. Or a mapping with
                those under `observation`, beside any `action_mask` and `state`.
            deterministic: If false, explore as in training.
            action_mask: `[rows, choices]`, if the env reports the legal actions in `info`.
            state: For an agent with a memory: a dictionary as in `act`, or a `[rows, size]` tensor.
            player: With several agents: the one whose observations these are.
        """
        inference, observations = self._rl_internals.playing(observations, player)
        return inference.actions(observations, deterministic, action_mask, state)

    def predict(
        self,
        observations: Observation,
        *,
        deterministic: bool = True,
        action_mask: ActionMask = None,
        state: ActingState = None,
        player: PlayerName = None,
    ) -> TensorDict:
        """`forward`'s `action`, with the `value`, `q`, `probabilities` and `next.state` that the agent has.

        Values are in the units of the env's rewards. `q` is `[rows, actions]` for Discrete actions, and else
        `[rows]`, of the chosen action. A central critic gives neither.
        """
        inference, observations = self._rl_internals.playing(observations, player)
        return inference.predict(observations, deterministic, action_mask, state)

    def build_networks(self: Agent, data: RLDataModule) -> Agent:
        """Make the networks now, with the first weights that a fit on `data` would give them.

        They can then be printed, loaded, frozen or changed before `fit`. Returns the agent.
        """
        with (internals := data_internals(data)).resources:
            internals.resolve(self._rl_internals)
            build_from(self._rl_internals, internals)
        return self.to(self.device, self.dtype)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls: type[Agent],
        checkpoint_path: str | os.PathLike[str],
        map_location: str | torch.device = "cpu",
        strict: bool = True,
        **overrides: Any,
    ) -> Agent:
        """The saved agent, ready to `act`. It needs no env, and runs no code that the file names.

        Args:
            checkpoint_path: A path or an fsspec URL.
            map_location: The device to put the agent on.
            strict: Whether the saved weights must match the networks exactly.
            overrides: Constructor arguments that replace the saved ones.
        """
        if overrides.get("init_from"):
            raise ConfigError("init_from starts a new agent, and a loaded one has weights. Give only one.")
        checkpoint = io.read(checkpoint_path, leave=["optimizer_states"])
        # Without `strict`, the caller's own arguments may ask for more than the file holds.
        size_limit = None if overrides and not strict else limits.size_limit(checkpoint_path)
        with limits.within(size_limit):
            agent = arguments.rebuild(cls, upgrade(checkpoint, checkpoint_path)["agent"], overrides)
        agent_internals(agent).size_limit = size_limit
        agent.on_load_checkpoint(checkpoint)
        agent.load_state_dict(checkpoint["state_dict"], strict=strict)
        return agent.to(map_location)

    # What is the same for every agent.

    @property
    def role_team(self) -> Any:
        """Its `Team` of roles, if it was built for several agents."""
        return self._rl_internals.group

    @property
    def role_agents(self) -> list["RLModule"]:
        """The agent of each role, of which this one is the first. Without a team it is the only one."""
        return list(self.role_team.members.values()) if self.role_team else [self]

    def own_modules(self) -> Iterator[nn.Module]:
        """`modules`, without any other agent among them, such as a teacher, or its parts."""
        others = (m for m in self.modules() if isinstance(m, RLModule) and m not in self.role_agents)
        foreign = {part for other in others for part in other.modules()}
        return (module for module in self.modules() if module not in foreign)

    def all_objectives(self) -> list[Objective]:
        """`objectives`, with the shared encoder and memory added to the first, then the extensions'."""
        return self._rl_internals.objectives()

    def followers(self) -> Sequence[Updater]:
        """The target updaters, each called after every `every` updates. Ours move each `Target`."""
        trained = (p for objective in self.all_objectives() for p in objective.parameters(frozen=True))
        return updaters([module for module in self.own_modules() if isinstance(module, Target)], trained)

    def fresh_parameters(self, draw: int) -> dict[str, Tensor]:
        """In a fit: new first values of the parameters, by name. A `draw` is the same on all ranks."""
        seed = data_internals(self.trainer.datamodule).settings.seed  # type: ignore[attr-defined]
        return self._rl_internals.fresh_parameters(derive(seed, "fresh weights", draw))

    def configure_optimizers(self) -> Any:
        """One optimizer for each objective. An override may return any form that Lightning documents."""
        return self._rl_internals.optimizer_config.make(self.all_objectives(), self._rl_internals.parts())

    def configure_sharding(self) -> dict[nn.Module, Mapping[str, ParallelStyle] | None]:
        """Under `ModelParallelStrategy`: the modules that FSDP gathers one at a time, each when it is called.

        By default these are the members of each `ModuleList` and `Sequential`, and all other linear,
        convolution and embedding layers, unless they are frozen or an extension's. Each maps to None, or to
        a plan for torch's `parallelize_module`. Targets follow their sources, and all else stays whole.
        """
        return {block: None for network in self._rl_internals.networks() for block in blocks(network)}

    def predict_step(self, batch: Any, *_: Any) -> TensorDict:
        """`predict` on a batch of raw observations, in any form that `forward` takes."""
        with torch.autocast(self.device.type, enabled=False):
            return self.predict(batch)
