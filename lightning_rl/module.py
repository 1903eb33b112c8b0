"""The LightningModule that every agent subclasses: its options, networks, losses and actions."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar, cast

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_rl.checkpoint import limits
from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core import names
from lightning_rl.core.fields import DISCOUNT, REWARD, TERMINATED, Step
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import derive, isolated
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError, RunError, check_int, check_range
from lightning_rl.multiagent.team import Team
from lightning_rl.needs import Needs, Sequences
from lightning_rl.networks.builder import Architecture, Networks
from lightning_rl.networks.normalizers import reward_normalizer
from lightning_rl.networks.target import Target, updaters
from lightning_rl.pipeline.view import AgentView, is_small
from lightning_rl.policy import inference
from lightning_rl.policy.policy import Policy
from lightning_rl.schedules import Schedule, Scheduled
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer import building
from lightning_rl.trainer.agent_steps import agent_steps
from lightning_rl.trainer.extensions import Extensions
from lightning_rl.trainer.hooks import TrainerHooks
from lightning_rl.trainer.objectives import all_objectives
from lightning_rl.trainer.warm_start import WarmStart
from lightning_rl.update.objective import Objective
from lightning_rl.update.optimizer_config import OptimizerConfig, own_rate
from lightning_rl.update.preparing import prepare

Agent = TypeVar("Agent", bound="RLModule")


class RLModule(names.RecordsArguments, TrainerHooks):
    """The base of all agents. A subclass defines `build` and `objectives`.

    Backward passes, all-reduces, clipping, optimizer steps, target updates, precision, compilation,
    logging and checkpoints come with it.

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
        hidden: The widths of the default MLP's hidden layers.
        activation: The default MLP's activation: a class, or its name in `torch.nn`.
        network: Replaces the MLP. It is built as `network(in_features, out_features)`.
        critic_network: Replaces `network` in critics.
        encoders: Replaces the encoders of observation keys. Each is built as `encoder(space)`.
        actor_keys: The observation keys that the actor sees; all if unset.
        critic_keys: The observation keys that critics see; all if unset.
        share_encoder: Give actor and critic one encoder, which the first objective trains.
        memory: A recurrent cell after a shared encoder: `GRU`, `LSTM`, `Attention` or your own.
        sequence_length: With a memory: the steps that gradients flow through.
        burn_in: With a memory, off-policy: the steps before them, which only refresh the state.
        central_critic: With several agents: critics also see the env's `state()`, or else all observations.
        agent_index: With several agents: tell each which of its role's agents it is.
        extensions: Parts that join the agent, such as `RND()`: each an `Extension`, its name, or
            `{class: name, ...}`.
        init_from: A checkpoint of any agent, whose policy and normalisers this one starts from. It also
            gives the arguments that shape the policy, where they are unset.
        compile: Compile the whole update and the acting step. It needs a C++ compiler.

    Attributes:
        on_policy: Whether the agent learns from each rollout once rather than from replay.
        data_defaults: Its values for `RLDataModule` arguments that the user leaves unset.
        mlp_options: Its further arguments for the default `MLP` of the `actor` and of the `critic`.
        export_arguments: Those that an export replaces, where no file could act as the agent does.
        is_warm: Whether it started from another policy, which then acts in place of a random warm-up.
        frames: The frames that it has been trained for.
        spec: The spaces of the env that it was built for.
        extensions: Its extensions, in order.
        role_team: Its roles, if it was built for several agents.
    """

    on_policy: ClassVar[bool] = False
    data_defaults: ClassVar[Mapping[str, float]] = {}
    mlp_options: Mapping[str, Mapping[str, Any]] = {}
    export_arguments: ClassVar[Mapping[str, Any]] = {}
    policy: Policy
    trunk_target: Any
    _needs: Needs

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
        extensions: Sequence[names.Component] = (),
        init_from: str | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.gamma, self.n_step = check_range("gamma", gamma, 0, 1), check_int("n_step", n_step)
        if self.on_policy and self.n_step > 1:
            raise ConfigError(f"n_step does not apply to {type(self).__name__}, which is on-policy.")
        self.optimizer_config = OptimizerConfig(
            names.resolve_component("optimizer", optimizer, Optimizer), lr_by_part or {}
        )
        if (bound := own_rate(self.optimizer_config.factory)) is not None and not self.sets("lr"):
            lr = bound
        elif bound not in (None, lr):
            raise ConfigError(f"lr is {lr}, but optimizer has an lr of {bound}. Give only one.")
        self.lr = Scheduled(lr, "lr")
        shape: dict[str, Any] = {"hidden": hidden, "activation": activation, "network": network}
        shape |= {"encoders": encoders, "actor_keys": actor_keys, "share_encoder": share_encoder}
        shape |= {"memory": memory, "normalize_observations": normalize_observations}
        shape |= {"agent_index": agent_index}
        self.warm_start = None if init_from is None else WarmStart(init_from, RLModule)
        self.is_warm = self.warm_start is not None
        self.dataset_split = self.warm_start.source.dataset_split if self.warm_start else {}
        if "init_from" in self.arguments:
            self.arguments["init_from"] = None
        self.policy_arguments = self.warm_start.shape(self, shape) if self.warm_start else shape
        self._all_arguments = self.all_arguments() | names.plain(names.describe(self.policy_arguments))
        self.save_hyperparameters(dict(self._all_arguments))
        self.max_grad_norm = (max_grad_norm and check_range("max_grad_norm", max_grad_norm, 0)) or None
        self.compiled, self.has_central_critic = compile, central_critic
        self.reward_normalizer = reward_normalizer(normalize_rewards)
        self._architecture = Architecture.of(
            self.policy_arguments, critic_network, critic_keys, self.mlp_options
        )
        self._sequences = None
        if self._architecture.memory:
            around = (0, 0) if self.on_policy else (check_int("burn_in", burn_in, 0), self.n_step - 1)
            self._sequences = Sequences(
                check_int("sequence_length", sequence_length), *around, self.on_policy
            )
        self.extensions = Extensions()
        self.extensions.join(self, extensions)
        self.frames = 0
        self.spec: EnvSpec | None = None
        self.role_team: Team | None = None

    # What an algorithm defines.

    def needs(self) -> Needs:
        """What the agent asks of its data. Change a field of `super().needs()` with `dataclasses.replace`."""
        return Needs(
            type(self).__name__,
            self.on_policy,
            sequences=self._sequences,
            n_step=self.n_step,
            next_features=not self.on_policy,
            data_defaults=self.data_defaults,
            global_state=self.has_central_critic,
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

    def warm_default(self, name: str, value: Any, default: Any) -> Any:
        """In a constructor: `default` if there is an `init_from` and the argument is unset, else `value`."""
        if self.warm_start:
            value = self.warm_start.default(self, name, value, default)
            self._all_arguments[name] = names.plain(names.describe(value))
            self.save_hyperparameters(dict(self._all_arguments))
        return value

    def refuse(self, *arguments: str, why: str) -> None:
        """In a constructor: raise if one of these arguments is set. `why` goes on from "which"."""
        for name in (name for name in arguments if not self.is_default(name, self._all_arguments[name])):
            raise ConfigError(f"{name} does not apply to {type(self).__name__}, which {why}.")

    def prepare(self, batch: TensorDict, *, with_next: bool = True) -> TensorDict:
        """Raw rows as a loss gets them: normalised, and with any shared encoder's `features`.

        Without `with_next`, those are not made for the next observation.
        """
        target: Any = self.trunk_target and self.trunk_target.network
        parts = (self.policy, self.reward_normalizer, target, self._needs.sequences)
        return prepare(batch, *parts, with_next=with_next)

    def discount(self, batch: TensorDict) -> Tensor:
        """`[rows, 1]`: what the value of `next.observation` counts for; 0 after a termination."""
        going = (~batch[TERMINATED]).to(batch[REWARD].dtype)
        return going * batch.get(DISCOUNT, self.gamma)

    def act(
        self,
        observation: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        state: dict[str, Any] | None = None,
        player: Any = None,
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
        return inference.act(*self._playing(observation, player), deterministic, action_mask, state)

    def forward(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        state: Any = None,
        player: Any = None,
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
        return inference.actions(*self._playing(observations, player), deterministic, action_mask, state)

    def predict(
        self,
        observations: Any,
        *,
        deterministic: bool = True,
        action_mask: Any = None,
        state: Any = None,
        player: Any = None,
    ) -> TensorDict:
        """`forward`'s `action`, with the `value`, `q`, `probabilities` and `next.state` that the agent has.

        Values are in the units of the env's rewards. `q` is `[rows, actions]` for Discrete actions, and else
        `[rows]`, of the chosen action. A central critic gives neither.
        """
        return inference.predict(*self._playing(observations, player), deterministic, action_mask, state)

    def build_networks(self: Agent, data: RLDataModule) -> Agent:
        """Make the networks now, with the first weights that a fit on `data` would give them.

        They can then be printed, loaded, frozen or changed before `fit`. Returns the agent.
        """
        try:
            data.resolve(self)
            self._build_from(data)
        finally:
            data.resources.close()
        return self.to(self.device, self.dtype)

    def _built(self) -> "RLModule":
        if self.spec is None:
            raise RunError("The agent has no networks yet: fit it, load it, or call build_networks(data).")
        return self

    def _playing(self, observations: Any, player: Any) -> tuple["RLModule", Any]:
        if self.role_team and self.spec:
            member, view = self.role_team.playing(player)
            return member, view.extend(observations, player, batched=True)
        if player is not None and self.spec:
            raise ConfigError("player: this agent was trained in an env with a single agent.")
        return self._built(), observations

    # What is the same for every agent.

    @property
    def role_agents(self) -> list["RLModule"]:
        """The agent of each role, of which this one is the first. Without a team it is the only one."""
        return list(self.role_team.members.values()) if self.role_team else [self]

    def build_for(self, spec: EnvSpec) -> None:
        """Make the networks for an env, unless they exist, in which case it must be alike."""
        if self.spec is not None:
            if difference := self.spec.difference(spec):
                hint = "" if self.spec.obstacle(spec) else " To start a new run from it, use init_from."
                raise ConfigError(f"{self._source} does not fit the agent's own: its {difference}.{hint}")
            return
        # On the CPU, so that a seed gives the same weights on every device.
        with torch.device("cpu"), limits.within(self.size_limit):
            building.build(self, spec, self._architecture)
        self.spec = spec
        for member in self.role_agents:
            member._needs = member.all_needs()  # noqa: SLF001

    def check_can_act(self, spec: EnvSpec) -> None:
        """Refuse an env that the policy cannot read, or that lacks some of its actions."""
        if obstacle := cast(EnvSpec, self._built().spec).obstacle(spec):
            raise ConfigError(f"env does not fit the agent's own: its {obstacle}.")

    def own_modules(self) -> Iterator[nn.Module]:
        """`modules`, without any other agent among them, such as a teacher, or its parts."""
        others = (m for m in self.modules() if isinstance(m, RLModule) and m not in self.role_agents)
        foreign = {part for other in others for part in other.modules()}
        return (module for module in self.modules() if module not in foreign)

    def all_needs(self) -> Needs:
        """`needs`, with those of the extensions."""
        needs = self.extensions.widen(self.needs())
        needs.check()
        return needs

    def all_objectives(self) -> list[Objective]:
        """`objectives`, with the shared encoder and memory added to the first, then the extensions'."""
        return all_objectives(self)

    def view(self) -> AgentView:
        """All that the data side gets of this agent."""
        placed = (self.device, cast(torch.dtype, self.dtype), self.compiled, is_small(self))
        own, *others = (
            AgentView(m.all_needs(), m.policy, m.postproc, *placed, self.frames, self.is_warm)
            for m in self.role_agents
        )
        roles = zip(self.role_team.views.values(), (own, *others), strict=True) if self.role_team else ()
        return dataclasses.replace(own, criteria=self.extensions.criteria(), roles=dict(roles))

    def followers(self) -> list[Any]:
        """What is called after every `every` updates: by default, to move each `Target`."""
        trained = (p for objective in self.all_objectives() for p in objective.parameters(frozen=True))
        return updaters([module for module in self.own_modules() if isinstance(module, Target)], trained)

    def fresh_parameters(self, draw: int) -> dict[str, Tensor]:
        """In a fit: new first values of the parameters, by name. A `draw` is the same on all ranks."""
        twin = copy.deepcopy(self)
        twin.spec = twin.size_limit = None
        with isolated(derive(self._data.settings.seed, "fresh weights", draw), self.device):
            twin.build_for(cast(EnvSpec, self.spec))
        return {name: parameter.detach() for name, parameter in twin.named_parameters()}

    def configure_optimizers(self) -> Any:
        """One optimizer for each objective. An override may return any form that Lightning documents."""
        return self.optimizer_config.make(self, self.all_objectives())

    @functools.wraps(LightningModule.log)
    def log(self, *args: Any, **kwargs: Any) -> None:
        Accesses.refuse("calls self.log")
        super().log(*args, **kwargs)

    def postproc(self, ranks: Ranks) -> list[Callable[[TensorDict], TensorDict]]:
        """The agent's own steps, which follow the user's."""
        return agent_steps(self, ranks)

    def commit_statistics(self, ranks: Ranks) -> None:
        """Move the observation normaliser by what every rank has collected."""
        for member in self.role_agents:
            member.policy.normalizer.commit(ranks)
