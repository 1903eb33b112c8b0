"""One agent as the learner of several roles."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core.aliases import ActingState, ActionMask, Observation, PlayerName
from lightning_rl.core.fields import flatten, to_tensordict
from lightning_rl.errors import ConfigError, check_range, suggestion
from lightning_rl.module import RLModule
from lightning_rl.multiagent.joint import AGENT_INDEX, GLOBAL_STATE, ROLES, RoleView
from lightning_rl.multiagent.minibatches import by_step, joint_fields, role_rows
from lightning_rl.multiagent.spaces import team_of
from lightning_rl.multiagent.view import TeamView
from lightning_rl.needs import Needs
from lightning_rl.networks.builder import Architecture
from lightning_rl.networks.encoders import select
from lightning_rl.pipeline.view import AgentView
from lightning_rl.policy.inference import Inference
from lightning_rl.schedules import Scheduled
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer.agent import agent_internals
from lightning_rl.trainer.extensions import Extensions
from lightning_rl.update.objective import Loss, Objective, ParameterGroup

_ROLE_OPTIONS = ("optimizer", "lr", "max_grad_norm")


class Team:
    """`agent.role_team`, for an env with several agents.

    Each role is learnt by an agent of the same class and arguments, as if it were alone: the first by the
    agent itself, and each other by a copy of it.

    Attributes:
        spec: The env's agents.
        members: The agent of each role.
        views: What each role sees.
    """

    def __init__(self, agent: RLModule, spec: EnvSpec) -> None:
        self.spec, self._first = team_of(spec), agent_internals(agent)
        if self._first.all_needs().global_state and not self.spec.state:
            raise ConfigError(
                "model: central_critic or QMIX needs a global state, and the weights have none."
            )
        self._options = _checked(self._first.for_groups["by_role"] or {})
        self._first.assign(teammates=nn.ModuleList())  # The copies must not hold those of an earlier build.
        teammates = [copy.deepcopy(agent) for _ in range(len(self.spec.agents) - 1)]
        self._first.assign(teammates=nn.ModuleList(teammates))
        self.members = dict(zip(self.spec.agents, [agent, *teammates], strict=True))
        is_indexed = agent.policy_arguments["agent_index"]
        self.views = {
            role: RoleView(
                role, self.spec.specs[role], own if is_indexed and len(own) > 1 else (), self.spec.state
            )
            for role, own in self.spec.agents.items()
        }

    def rows(self, batch: TensorDict, role: str) -> TensorDict:
        """From a minibatch of the whole team: one role's rows as its losses get them."""
        return agent_internals(self.members[role]).prepare_own(role_rows(batch, role))

    def by_step(self, values: Tensor, batch: TensorDict, role: str) -> Tensor:
        """`[steps, agents]`, from a value for each of `rows(batch, role)`."""
        return by_step(values, batch, role)

    def shared(self, batch: TensorDict) -> TensorDict:
        """`[steps]`: what belongs to no role, such as the flags and any normalised `global_state`."""
        fields, window = flatten(batch.exclude(ROLES)), self._first.needs.sequences
        if window:
            shown = window.learnt if window.flatten else slice(None)
            fields = {key: value[:, shown].flatten(0, 1) for key, value in fields.items()}
        rows = to_tensordict(fields)
        for step in (rows, rows["next"]) if self.spec.state else ():
            step["observation"] = self._first.agent.policy.normalizer(step)
        return rows

    def prefix(self, name: str) -> str:
        """What the names of this role's metrics begin with: nothing, if it is the only one."""
        return f"{name}/" if len(self.members) > 1 else ""

    def role_of(self, player: PlayerName) -> str:
        """The role of the agent with this name. None stands for any, if all play alike."""
        known = {agent: role for role, agents in self.spec.agents.items() for agent in agents}
        view, *others = self.views.values()
        if player is None and not (others or view.indexed):
            return view.name
        if player not in known:
            listed = ", ".join(map(str, known))
            raise ConfigError(
                f"player must be one of {listed}, got {player!r}.{suggestion(str(player), map(str, known))}"
            )
        return known[player]

    # What `trainer.protocols.Group` asks for.

    def build(self) -> None:
        learning = {role: view.spec(learning=True) for role, view in self.views.items()}
        is_central = self._first.for_groups["central_critic"]
        # The agent itself comes last, since its extensions may be for the whole team.
        for role, member in reversed(self.members.items()):
            view, own = self.views[role], agent_internals(member)
            acting, own.can_estimate = view.spec(learning=False), not is_central
            if own is not self._first:
                own.warm_start = None
                own.assign(spec=acting, extensions=Extensions(e for e in member.extensions if not e.for_team))
            try:
                architecture = _for_role(own.architecture, view, learning.values())
                architecture.frozen = self._first.architecture.frozen
                if not own.build_policy(learning[role], acting, architecture).has_critic and is_central:
                    name = type(member).__name__
                    raise ConfigError(
                        f"central_critic: {name} has no critic. For DQN, see the extension QMIX."
                    )
            except ConfigError as error:
                raise ConfigError(f"{error} (In the role {role}.)") from error

    def check_resume(self, settings: Mapping[str, Any]) -> None:
        if (before := sorted(settings.get("by_role") or ())) != sorted(self._options):
            raise ConfigError(
                f"by_role: the checkpoint has optimizers for {', '.join(before) or 'no single role'}. Name "
                "the same roles, or go on from a file without optimizers, such as best.ckpt."
            )

    def objectives(self, by_member: Sequence[Sequence[Objective]]) -> list[Objective]:
        """The roles' objectives of one name as one, whose loss is their sum."""
        # Only training needs them all: a test may give a role to a fixed player.
        if unknown := [str(role) for role in self._options if role not in self.members]:
            hint = suggestion(unknown[0], self.members)
            raise ConfigError(f"by_role: {unknown[0]} is none of {', '.join(self.members)}.{hint}")
        named: dict[str, dict[str, Objective]] = {}
        for role, objectives in zip(self.members, by_member, strict=True):
            for objective in objectives:
                named.setdefault(objective.name, {})[role] = objective
        return [self._joined(parts) for parts in named.values()]

    def _joined(self, parts: dict[str, Objective]) -> Objective:
        first = next(iter(parts.values()))
        return dataclasses.replace(
            first,
            loss=functools.partial(self._loss, parts),
            trains=[part for objective in parts.values() for part in objective.trains],
            until=first.until and functools.partial(self._until, parts),
            after_step=None,
            groups=[
                self._group(role, objective) for role, objective in parts.items() if role in self._options
            ],
        ).then(*(objective.after_step for objective in parts.values() if objective.after_step))

    def _group(self, role: str, objective: Objective) -> ParameterGroup:
        # A role's options replace the agent's arguments, and so give way to an objective's own, as those do.
        options = {
            name: value for name, value in self._options[role].items() if getattr(objective, name) is None
        }
        return ParameterGroup(role, objective.parameters(frozen=True), **options)

    def _loss(self, parts: dict[str, Objective], batch: TensorDict) -> Loss:
        losses, errors = [], []
        metrics: dict[str, Tensor] = {}
        for role, objective in parts.items():
            Accesses.enter(objective.loss)
            loss, own = objective.loss(rows := self.rows(batch, role))
            losses.append(loss)
            metrics |= {self.prefix(role) + name: value for name, value in own.items()}
            if "td_error" in own:
                errors.append(by_step(own["td_error"] * (rows["weight"].squeeze(-1) > 0), batch, role))
        if errors:  # A step's priority is that of the agent with the largest error.
            metrics["td_error"] = torch.cat(errors, 1).amax(1)
        return functools.reduce(torch.add, losses), metrics

    def _until(self, parts: dict[str, Objective], metrics: dict[str, Tensor]) -> Tensor:
        own = {
            role: {name.removeprefix(self.prefix(role)): v for name, v in metrics.items()} for role in parts
        }
        return torch.stack([o.until(own[role]) for role, o in parts.items() if o.until]).any()

    def minibatch_transform(self, needs: Needs) -> Callable[[TensorDict], TensorDict] | None:
        found = {role: member.extensions.minibatch_transform(needs) for role, member in self.members.items()}
        transforms = {role: transform for role, transform in found.items() if transform}

        def transform(batch: TensorDict) -> TensorDict:
            fields = flatten(batch)
            for role, change in transforms.items():
                fields |= joint_fields(change(role_rows(batch, role)), role, len(batch))
            return to_tensordict(fields)

        return transform if transforms else None

    def view(self, by_member: Sequence[AgentView]) -> TeamView:
        return TeamView(**vars(by_member[0]), roles=dict(zip(self.views.values(), by_member, strict=True)))

    def playing(
        self, observations: Observation, player: PlayerName, *, batched: bool = True
    ) -> tuple[Inference, Observation]:
        role = self.role_of(player)
        inference = agent_internals(self.members[role]).inference()
        return inference, self.views[role].extend(observations, player, batched=batched)

    def act(
        self,
        observation: Observation,
        player: PlayerName,
        deterministic: bool,
        masks: ActionMask,
        state: ActingState,
    ) -> Any:
        if player is not None or self.spec.turn_based:
            inference, observation = self.playing(observation, player, batched=False)
            if state is not None and player is not None:
                state = state.setdefault(player, {})
            elif state is not None and inference.policy.state_size:
                raise ConfigError("player is needed, since each player has a state of its own.")
            return inference.act(observation, deterministic, masks, state)
        if not isinstance(observation, Mapping):
            raise ConfigError(
                "act takes a dictionary of observations by agent, or one observation and its player."
            )
        return {
            agent: self.act(own, agent, deterministic, (masks or {}).get(agent), state)
            for agent, own in observation.items()
            if agent not in self.spec.fixed
        }


def _checked(by_role: Any) -> dict[str, dict[str, Any]]:
    """The agent's `by_role`, as arguments of `ParameterGroup`."""
    if not (isinstance(by_role, Mapping) and all(isinstance(own, Mapping) for own in by_role.values())):
        raise ConfigError(
            f"by_role must give options to roles, as in {{scout: {{lr: 1e-3}}}}; got {by_role!r}."
        )
    checked = {}
    for role, given in by_role.items():
        if unknown := [str(name) for name in given if name not in _ROLE_OPTIONS]:
            hint = suggestion(unknown[0], _ROLE_OPTIONS)
            raise ConfigError(f"by_role.{role}: {unknown[0]} is none of {', '.join(_ROLE_OPTIONS)}.{hint}")
        own = checked[role] = dict(given)
        if "lr" in own:
            own["lr"] = Scheduled(own["lr"], f"by_role.{role}.lr")
        if "max_grad_norm" in own:
            own["max_grad_norm"] = check_range(f"by_role.{role}.max_grad_norm", own["max_grad_norm"] or 0, 0)
    return checked


def _for_role(architecture: Architecture, view: RoleView, team: Iterable[EnvSpec]) -> Architecture:
    """A copy for one role, without the keys that only others of the `team` have.

    Its networks see the keys that we add whichever the user has chosen, but the actor no global state.
    """
    own = view.spec(learning=True)
    if hidden := {*own.privileged} & {*(architecture.actor_keys or ())}:
        raise ConfigError(f"actor_keys: only critics can see {min(hidden)}, since acting does without it.")
    leaves = {key: leaf for spec in team for key, leaf in spec.observations.items()}

    def kept(argument: str) -> list[str]:
        keys = getattr(architecture, argument) or ()
        return [key for key in keys if select(argument, leaves, [key]).keys() & own.observations.keys()]

    index, state = [AGENT_INDEX[1]] if view.indexed else [], [GLOBAL_STATE[1]] if view.state else []
    actor, critic = kept("actor_keys"), kept("critic_keys")
    return dataclasses.replace(
        architecture,
        encoders={key: architecture.encoders[key] for key in kept("encoders")},
        actor_keys=actor and [*actor, *index],
        critic_keys=critic and [*critic, *index, *state],
    )
