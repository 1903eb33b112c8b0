"""All that an `RLModule` does behind its public methods, so that a subclass is free to use any other name."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from lightning.pytorch import LightningModule
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_rl.checkpoint import limits
from lightning_rl.core import names, shards
from lightning_rl.core.aliases import Observation, PlayerName
from lightning_rl.core.fields import Step
from lightning_rl.core.ranks import Ranks
from lightning_rl.core.seeds import isolated
from lightning_rl.envs.codec import codec_of
from lightning_rl.errors import ConfigError, RunError, check_int
from lightning_rl.needs import Needs, Sequences
from lightning_rl.networks.bfloat16 import check_none_trained
from lightning_rl.networks.builder import Actor, Architecture, Networks
from lightning_rl.networks.encoders import Encoder
from lightning_rl.networks.frozen import as_stored, check_still_frozen
from lightning_rl.networks.hollow import hollow
from lightning_rl.networks.normalizers import ObservationNormalizer, reward_normalizer
from lightning_rl.networks.pretrained import models_from
from lightning_rl.networks.recomputing import recompute
from lightning_rl.networks.target import Target
from lightning_rl.pipeline.view import AgentView, is_small
from lightning_rl.plugins import plugin
from lightning_rl.policy.inference import Inference
from lightning_rl.policy.policy import Policy
from lightning_rl.policy.probing import check_actor, check_coded
from lightning_rl.postproc.chain import ChunkStep
from lightning_rl.schedules import Scheduled
from lightning_rl.specs import EnvSpec, Key
from lightning_rl.trainer.agent_steps import agent_steps, unobserved
from lightning_rl.trainer.extensions import Extensions
from lightning_rl.trainer.protocols import Agent, Group
from lightning_rl.trainer.sharding import Sharding
from lightning_rl.trainer.warm_start import WarmStart
from lightning_rl.update.backend import GradientBackend
from lightning_rl.update.engine import UpdatePlan
from lightning_rl.update.objective import Objective
from lightning_rl.update.optimizer_config import OptimizerConfig, Parts, own_rate

Tensors: TypeAlias = tuple[Tensor, ...]
_NO_NETWORKS = ("policy", "teammates", "extensions")
#: The arguments that shape the policy, which `init_from` takes from its checkpoint.
_POLICY_ARGUMENTS = ["actor", "hidden", "activation", "network", "encoders", "actor_keys", "share_encoder"]
_POLICY_ARGUMENTS += ["memory", "normalize_observations", "agent_index"]


class AgentInternals:
    """Made at the end of `RLModule.__init__`, from its arguments.

    Args:
        agent: The agent.
        given: The arguments.
        for_groups: Those of them that only a `Group` reads.
        load: Loads any agent from a checkpoint.

    Attributes:
        module: The same agent, as Lightning sees it.
        settings: Every argument as plain data, with the defaults.
        refused: The arguments that it has said do not apply to it.
        group: The agents that it learns with, if it was built for an env with several.
        sequences: What its memory needs of minibatches, if it has one.
        needs: Once it is built: `all_needs`.
        frozen: Once it is built: its frozen encoders, by leaf.
        ignored: Once it is built: a message for each argument that has shaped none of its networks.
        store_features: In a fit: the step that adds their features to chunks, if any does.
        can_estimate: Whether its critics can read what acting has.
        size_limit: If a checkpoint has given the arguments: the bytes that its size allows for the networks.
        microbatch_size: The most rows in a piece of `in_microbatches`, as the latest fit has set it.
        spec_is_inferred: Whether its spaces came from a dataset. It may then train in any env that fits.
        dataset_split: Which episodes of a dataset it has learnt from, and which were held out.
        spaces_from: What errors call the origin of the spaces that it is to be built for.
        sharding: Has the copies that act, once a strategy has sharded the networks.
        is_hollow: Whether the next build is to leave out large weights, which another rank will send.
        came_built: Whether it had networks before this fit, which may thus be trained already.
    """

    needs: Needs
    frozen: Mapping[Key, nn.Module]
    ignored: Sequence[str]
    refused: frozenset[str] = frozenset()
    store_features: ChunkStep | None = None
    group: Group | None = None
    sequences: Sequences | None = None
    size_limit: int | None = None
    microbatch_size: int | None = None
    spaces_from = "env"
    sharding: Sharding | None = None
    can_estimate, spec_is_inferred, came_built, is_hollow = True, False, False, False

    def __init__(
        self,
        agent: Agent,
        given: Mapping[str, Any],
        for_groups: Mapping[str, Any],
        load: Callable[..., Agent],
    ) -> None:
        self.agent, self.module = agent, cast(LightningModule, agent)
        self.compiled, self.for_groups = given["compile"], for_groups
        self.recomputes = given["activation_checkpointing"]
        if self.compiled and self.recomputes:
            raise ConfigError(
                "activation_checkpointing would have no effect with compile, which decides by itself what to "
                "keep. Give only one."
            )
        self.gradient_backend = names.part("gradient_backend", given["gradient_backend"], GradientBackend)
        optimizer, lr = names.resolve_component("optimizer", given["optimizer"], Optimizer), given["lr"]
        if (bound := own_rate(optimizer)) is not None and not agent.sets("lr"):
            lr = bound
        elif bound not in (None, lr):
            raise ConfigError(f"lr is {lr}, but optimizer has an lr of {bound}. Give only one.")
        self.assign(lr=Scheduled(lr, "lr"), frames=0, spec=None, is_warm=given["init_from"] is not None)
        self.optimizer_config = OptimizerConfig(optimizer, agent.lr, given["lr_by_part"] or {})

        self.warm_start = WarmStart(given["init_from"], load) if agent.is_warm else None
        self.dataset_split: dict[str, Any] = {}
        shape = {name: given[name] for name in _POLICY_ARGUMENTS}
        if self.warm_start:
            self.dataset_split = agent_internals(self.warm_start.source).dataset_split
            shape = self.warm_start.shape(agent, shape)
        if "init_from" in agent.arguments:
            agent.arguments["init_from"] = None
        self.settings = names.all_arguments(agent)

        self.architecture = Architecture.of(
            shape, given["critic_network"], given["critic_keys"], agent.mlp_options
        )
        if codec_of(actor := self.architecture.actor):
            for name in ("hidden", "activation", "network", "encoders"):
                if not names.is_default(type(agent), name, given[name]):
                    raise ConfigError(
                        f"{name} does not apply to an agent whose actor is a {type(actor).__name__}."
                    )
                shape[name] = given[name]  # `init_from` may have brought another agent's default.
                agent.arguments.pop(name, None)
            if "actor" in agent.arguments:
                # It may have pinned down what it was given, such as the version of its files.
                agent.arguments["actor"] = names.describe(actor)
        self.note_settings(shape | {"lr": lr})
        if self.architecture.memory:
            burn_in = 0 if agent.on_policy else check_int("burn_in", given["burn_in"], 0)
            length = check_int("sequence_length", given["sequence_length"])
            self.sequences = Sequences(length, burn_in, agent.n_step - 1, cross_episodes=agent.on_policy)
        self.assign(policy_arguments=shape, reward_normalizer=reward_normalizer(given["normalize_rewards"]))
        self.assign(extensions=Extensions())
        agent.extensions.join(agent, given["extensions"])

    def assign(self, **attributes: object) -> None:
        """Set attributes of the agent that are reserved for us."""
        for name, value in attributes.items():
            nn.Module.__setattr__(self.module, name, value)  # type: ignore[arg-type]

    def note_settings(self, values: Mapping[str, Any]) -> None:
        """Record the values that arguments have turned out to have."""
        self.settings |= names.plain(names.describe(values))
        self.module.save_hyperparameters(dict(self.settings))

    @property
    def members(self) -> dict[str, "AgentInternals"]:
        """Those of each agent of the group, by name. Without a group there is only this one."""
        return {n: agent_internals(a) for n, a in self.group.members.items()} if self.group else {"": self}

    # Making the networks.

    def build_for(self, spec: EnvSpec) -> None:
        """Make the networks for these spaces, unless they exist, in which case the spaces must be alike."""
        if (own := self.agent.spec) is not None:
            if difference := own.difference(spec):
                hint = "" if own.obstacle(spec) else " To start a new run from it, use init_from."
                raise ConfigError(f"{self.spaces_from} does not fit the agent's own: its {difference}.{hint}")
            return
        asked = {
            name: self.agent.policy_arguments.get(name, given) for name, given in self.for_groups.items()
        }
        if not spec.team and (name := next(filter(asked.get, asked), None)):
            raise ConfigError(f"{name} applies to an env with several agents, and this has one.")
        self.group = self.sharding = None
        self.assign(spec=spec)
        memory = hollow() if self.is_hollow else contextlib.nullcontext()
        models = self.warm_start.models() if self.warm_start else contextlib.nullcontext()
        try:
            # On the CPU, so that a seed gives the same weights on every device.
            with torch.device("cpu"), limits.within(self.size_limit), memory, models:
                if spec.team:
                    self.group = group = plugin(Group)(self.agent, spec)
                    group.build()
                else:
                    self.build_policy(spec, spec, self.architecture)
            if self.recomputes and not sum(recompute(n) for m in self.members.values() for n in m.networks()):
                raise ConfigError(
                    "activation_checkpointing found nothing to compute again. It needs a Sequential, or a "
                    "ModuleList of blocks."
                )
        except BaseException:
            self.assign(spec=None)
            raise
        finally:
            self.is_hollow = False

    def build_policy(self, learning: EnvSpec, acting: EnvSpec, architecture: Architecture) -> Networks:
        """Let the agent and its extensions make their networks, for the spaces of `learning` and `acting`."""
        agent, name = self.agent, type(self.agent).__name__
        limits.check_spaces(learning, self.size_limit)
        networks = Networks(learning, architecture)
        actor = agent.build(networks)
        if not isinstance(actor, nn.Module):
            raise ConfigError(f"{name}.build must return the actor, got {type(actor).__name__}.")
        if dict(self.module.named_children()).get("actor", actor) is not actor:
            raise ConfigError(f"{name} sets self.actor, which is reserved for what build returns. Rename it.")
        scope = agent.policy_arguments["normalize_observations"]
        normalizer = ObservationNormalizer(learning.observations if scope else {}, scope == "all")
        self.assign(policy=Policy(acting, normalizer, networks.trunk, actor))
        if architecture.actor is not None:
            if networks.actor_needs is None:
                raise ConfigError(
                    f"actor does not apply to {name}, whose losses read the inside of its own. Set network "
                    "or encoders, or use PPO, SAC, BC or IQL."
                )
            if scope and architecture.actor.normalizes:
                kind = type(architecture.actor).__name__
                raise ConfigError(
                    f"normalize_observations does not apply to a {kind}, which does that itself."
                )
            check_coded(agent.policy, name, has_critic=networks.has_critic, compiled=self.compiled)
            if not self.is_hollow:
                check_actor(agent.policy, networks.actor_needs, name)
        target = next((module for module in agent.own_modules() if isinstance(module, Target)), None)
        self.assign(
            trunk_target=target and networks.trunk and Target(networks.trunk, target.tau, target.every)
        )
        agent.extensions.build(networks, agent.policy)
        self.needs, self.frozen, self.ignored = self.all_needs(), networks.frozen, networks.ignored(name)
        return networks

    def networks(self) -> list[nn.Module]:
        """The agent's own networks, without those of its extensions and of other agents."""
        policy, own = self.agent.policy, {*self.agent.own_modules()}
        others = (child for name, child in self.module.named_children() if name not in _NO_NETWORKS)
        return [network for network in (policy.trunk, policy.actor, *others) if network in own]

    def shard(self, mesh: DeviceMesh, device: torch.device, ranks: Ranks) -> None:
        """Divide the networks among the ranks, each of which must call this."""
        agents = [member.agent for member in self.members.values()]
        units: dict[nn.Module, Any] = {}
        for agent in agents:
            if not isinstance(own := agent.configure_sharding(), Mapping):
                raise ConfigError(
                    "configure_sharding must return a dictionary, as dict.fromkeys(units) does."
                )
            units.update(own)
        policies = [agent.policy for agent in agents]
        may_reset = bool(self.agent.extensions.having("on_cycle_end"))
        sharding = Sharding(self.module, policies, units, mesh, device, ranks, keep_outline=may_reset)
        for member in self.members.values():
            member.sharding = sharding

    @property
    def acting(self) -> Policy:
        """The policy, or its whole copy if it is sharded."""
        return self.sharding.copies.of(self.agent.policy) if self.sharding else self.agent.policy

    def start_warm(self) -> None:
        """Copy the policy of any `init_from` into the networks that were just built."""
        if self.warm_start:
            both = (agent_internals(self.warm_start.source), self)
            theirs, ours = ({name: member.agent for name, member in each.members.items()} for each in both)
            try:
                self.warm_start.apply(theirs, ours)
            except ConfigError:
                self.assign(spec=None)
                raise
            self.warm_start = None

    def fresh_parameters(self, seed: int) -> dict[str, Tensor]:
        """The parameters that building the networks anew would give, by name."""
        if (outline := self.sharding.outline if self.sharding else self.module) is None:
            raise ConfigError("fresh_parameters of a sharded agent serves only an extension's on_cycle_end.")
        twin, spec = copy.deepcopy(outline), self.spec
        (own := agent_internals(twin)).assign(spec=None)
        own.size_limit, trained = None, {p for p in own.agent.policy.actor.parameters() if p.requires_grad}
        with isolated(seed, self.module.device), models_from(self.module.state_dict):
            own.build_for(spec)
        if own.architecture.actor is not None and not trained.isdisjoint(own.architecture.actor.parameters()):
            raise ConfigError(
                f"actor: {type(own.architecture.actor).__name__} has layers that its build does not make, so "
                "they cannot be given fresh weights. Make them in build, or freeze them."
            )
        present = dict(self.module.named_parameters())
        return {name: shards.like(p.detach(), present.get(name, p)) for name, p in twin.named_parameters()}

    @property
    def spec(self) -> EnvSpec:
        """The spaces that the networks were built for."""
        if self.agent.spec is None:
            raise RunError("The agent has no networks yet: fit it, load it, or call build_networks(data).")
        return self.agent.spec

    def check_can_act(self, spec: EnvSpec) -> None:
        """Refuse an env that the policy cannot read, or that lacks some of its actions."""
        if obstacle := self.spec.obstacle(spec):
            raise ConfigError(f"env does not fit the agent's own: its {obstacle}.")

    # What the layers below get in place of the agent.

    def all_needs(self) -> Needs:
        """The agent's needs, with those of its extensions."""
        needs = self.agent.extensions.widen(self.agent.needs())
        needs.check()
        return needs

    def objectives(self) -> list[Objective]:
        """See `RLModule.all_objectives`."""
        by_member = []
        for agent in (member.agent for member in self.members.values()):
            first, *rest = agent.objectives()
            shared = [agent.policy.trunk] if agent.policy.trunk else []
            own = [dataclasses.replace(first, trains=[*first.trains, *shared]), *rest]
            by_member.append(agent.extensions.add_objectives(own, for_team=False))
        joined = self.group.objectives(by_member) if self.group else by_member[0]
        return list(map(_with_constraints, self.agent.extensions.add_objectives(joined, for_team=True)))

    def update_plan(self) -> UpdatePlan:
        """What one update consists of now."""
        check_still_frozen(self.module)
        check_none_trained(self.module)
        transform = (self.group or self.agent.extensions).minibatch_transform(self.needs)
        return UpdatePlan(self.agent.all_objectives(), self.agent.followers(), transform)

    def prepare(self, batch: TensorDict) -> TensorDict:
        """A raw minibatch as the losses of `update_plan` get it."""
        return batch if self.group else self.prepare_own(batch)

    def prepare_own(self, batch: TensorDict) -> TensorDict:
        """This agent's own rows, straight from the buffer, as its losses get them."""
        if not self.store_features:
            return self.agent.prepare(batch, with_next=self.needs.next_features)
        with as_stored(lambda _: True):
            return self.agent.prepare(batch, with_next=self.needs.next_features)

    def in_microbatches(self, function: Callable[[TensorDict], Tensors], rows: TensorDict) -> Tensors:
        """See `RLModule.in_microbatches`."""
        count = math.ceil(len(rows) / (self.microbatch_size or len(rows)))
        pieces = rows.chunk(count) if count > 1 else [rows]
        most = self.sharding.most(len(pieces)) if self.sharding else 0
        results = [function(piece) for piece in pieces]
        for _ in range(most - len(pieces)):
            function(rows[:1])  # Other ranks have more rows, and need this one's shards for them.
        if count == 1:
            return results[0]
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def parts(self) -> Parts:
        """The parameters by the names that `lr_by_part` may use."""
        encoders = (module for module in self.module.modules() if isinstance(module, Encoder))
        parts: dict[str, set[Tensor]] = {"encoder": {p for encoder in encoders for p in encoder.parameters()}}
        for member in self.members.values():
            actor = member.agent.policy.actor
            # An actor that holds a whole model says by its attributes what is what.
            within = {n: m for n, m in actor.named_children() if n in ("actor", "critic", "encoder")}
            own = {n: m for n, m in member.module.named_children() if n not in ("policy", "teammates")}
            for name, module in ({"actor": actor} | within | own).items():
                parts.setdefault(name, set()).update(module.parameters())
            if isinstance(actor, Actor) and "critic" in within:
                parts["actor"] -= {*within["critic"].parameters()}
            for name, parameter in member.module.named_parameters(recurse=False):
                parts.setdefault(name, set()).add(parameter)
        return parts

    def inference(self) -> Inference:
        """What acts on raw observations with this agent's own policy."""
        spec, policy = self.spec, self.acting
        owner = nn.ModuleList([self.module, policy]) if self.sharding else self.module
        return Inference(policy, spec, self.agent.lr.value, self._estimates, owner)

    def playing(self, observations: Observation, player: PlayerName) -> tuple[Inference, Observation]:
        """Who acts on a batch of raw observations, and those as it takes them."""
        inference = self.inference()
        if self.group:
            return self.group.playing(observations, player)
        if player is not None:
            raise ConfigError("player: this agent was trained in an env with a single agent.")
        return inference, observations

    def _estimates(self, step: Step, action: Any) -> dict[str, Tensor]:
        scale = self.agent.reward_normalizer.scale if self.agent.reward_normalizer else 1
        estimates = self._alone(self.agent.estimates, "predict")(step, action) if self.can_estimate else {}
        return {name: value / scale for name, value in estimates.items()}

    def _alone(self, function: Callable[..., Any], what: str) -> Callable[..., Any]:
        return functools.partial(self.sharding.alone, function, what) if self.sharding else function

    def view(self) -> AgentView:
        """All that the data side gets of the agent. Every rank must call this."""
        agent, module = self.agent, self.module
        if self.sharding:
            self.sharding.copies.refresh()
        criteria = [
            dataclasses.replace(c, measure=self._alone(c.measure, f"The criterion {c.name}"))
            for c in agent.extensions.criteria()
        ]
        placed = (module.device, cast(torch.dtype, module.dtype), self.compiled, is_small(module))
        shared = (*placed, agent.frames, agent.is_warm, criteria, functools.partial(unobserved, agent))
        views = []
        for member in self.members.values():
            needs = member.all_needs()
            steps = functools.partial(agent_steps, member.agent, needs, member.store_features)
            views.append(AgentView(needs, member.inference(), steps, *shared))
        return self.group.view(views) if self.group else views[0]


def agent_internals(agent: object) -> AgentInternals:
    """What is behind an `RLModule`."""
    if not isinstance(found := getattr(agent, "_rl_internals", None), AgentInternals):
        raise ConfigError(f"model must be an RLModule, got a {type(agent).__name__}.")
    return found


def _with_constraints(objective: Objective) -> Objective:
    """After each step, first call the `constrain` of every layer that has one and was trained."""
    trained = (layer for part in objective.trains if isinstance(part, nn.Module) for layer in part.modules())
    layers: list[Any] = [layer for layer in dict.fromkeys(trained) if hasattr(layer, "constrain")]
    calls = [layer.constrain for layer in layers if any(p.requires_grad for p in layer.parameters())]
    later = [objective.after_step] if objective.after_step else []
    return dataclasses.replace(objective, after_step=None).then(*calls, *later)
