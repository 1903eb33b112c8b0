"""One agent as the learner of several roles."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core.fields import flatten, to_tensordict
from lightning_rl.errors import ConfigError, suggestion
from lightning_rl.multiagent.joint import ROLES, RoleView
from lightning_rl.multiagent.minibatches import by_step, joint_fields, role_rows
from lightning_rl.policy import inference
from lightning_rl.specs import TeamSpec
from lightning_rl.update.objective import Loss, Objective

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


class Team:
    """`agent.role_team`, for an env with several agents.

    Each role is learnt by an agent of the same class and arguments, as if it were alone: the first by the
    agent itself, and each other by a copy of it.

    Attributes:
        spec: The env's agents.
        members: The agent of each role.
        views: What each role sees.
    """

    def __init__(self, spec: TeamSpec, members: Sequence["RLModule"], indexed: bool) -> None:
        self.spec, self.members = spec, dict(zip(spec.agents, members, strict=True))
        self.views = {
            role: RoleView(role, spec.specs[role], agents if indexed and len(agents) > 1 else (), spec.state)
            for role, agents in spec.agents.items()
        }

    def prefix(self, role: str) -> str:
        """What a role's metrics begin with."""
        return f"{role}/" if len(self.members) > 1 else ""

    def rows(self, batch: TensorDict, role: str) -> TensorDict:
        """From a minibatch of the whole team: one role's rows as its losses get them."""
        member = self.members[role]
        return member.prepare(role_rows(batch, role), with_next=member.all_needs().next_features)

    def by_step(self, values: Tensor, batch: TensorDict, role: str) -> Tensor:
        """`[steps, agents]`, from a value for each of `rows(batch, role)`."""
        return by_step(values, batch, role)

    def shared(self, batch: TensorDict) -> TensorDict:
        """`[steps]`: what belongs to no role, such as the flags and any normalised `global_state`."""
        first = next(iter(self.members.values()))
        fields, window = flatten(batch.exclude(ROLES)), first.all_needs().sequences
        if window:
            shown = window.learnt if window.flatten else slice(None)
            fields = {key: value[:, shown].flatten(0, 1) for key, value in fields.items()}
        rows = to_tensordict(fields)
        for step in (rows, rows["next"]) if self.spec.state else ():
            step["observation"] = first.policy.normalizer(step)
        return rows

    def objectives(self, by_member: Sequence[Sequence[Objective]]) -> list[Objective]:
        """The roles' objectives of one name as one, whose loss is their sum."""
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
            after_step=functools.partial(_after_step, parts)
            if any(o.after_step for o in parts.values())
            else None,
        )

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
        # A step's priority is that of the agent with the largest error.
        return functools.reduce(torch.add, losses), metrics | (
            {"td_error": torch.cat(errors, 1).amax(1)} if errors else {}
        )

    def _until(self, parts: dict[str, Objective], metrics: dict[str, Tensor]) -> Tensor:
        own = {
            role: {name.removeprefix(self.prefix(role)): v for name, v in metrics.items()} for role in parts
        }
        return torch.stack([o.until(own[role]) for role, o in parts.items() if o.until]).any()

    def minibatch_transform(self) -> Callable[[TensorDict], TensorDict] | None:
        """What changes each role's part of a minibatch, if anything does."""
        found = {role: member.extensions.minibatch_transform() for role, member in self.members.items()}
        transforms = {role: transform for role, transform in found.items() if transform}

        def transform(batch: TensorDict) -> TensorDict:
            fields = flatten(batch)
            for role, change in transforms.items():
                fields |= joint_fields(change(role_rows(batch, role)), role, len(batch))
            return to_tensordict(fields)

        return transform if transforms else None

    def playing(self, player: Any) -> tuple["RLModule", RoleView]:
        """Who plays the agent of this name. None stands for any, if all play alike."""
        known = {agent: role for role, agents in self.spec.agents.items() for agent in agents}
        view, *others = self.views.values()
        if player is None and not (others or view.indexed):
            return self.members[view.name], view
        if player not in known:
            listed = ", ".join(map(str, known))
            raise ConfigError(
                f"player must be one of {listed}, got {player!r}.{suggestion(str(player), map(str, known))}"
            )
        return self.members[known[player]], self.views[known[player]]

    def act(self, observation: Any, player: Any, deterministic: bool, masks: Any, state: Any) -> Any:
        """See `RLModule.act`."""
        if player is not None or self.spec.turn_based:
            member, view = self.playing(player)
            if state is not None and player is not None:
                state = state.setdefault(player, {})
            elif state is not None and member.policy.state_size:
                raise ConfigError("player is needed, since each player has a state of its own.")
            return inference.act(
                member, view.extend(observation, player, batched=False), deterministic, masks, state
            )
        if not isinstance(observation, Mapping):
            raise ConfigError(
                "act takes a dictionary of observations by agent, or one observation and its player."
            )
        return {
            agent: self.act(own, agent, deterministic, (masks or {}).get(agent), state)
            for agent, own in observation.items()
            if agent not in self.spec.fixed
        }


def _after_step(parts: dict[str, Objective]) -> None:
    for objective in parts.values():
        if objective.after_step:
            Accesses.enter(objective.after_step)
            objective.after_step()
