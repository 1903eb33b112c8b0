"""The policies of several roles as one, which acts on joint rows."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_rl.core.fields import EXPLORATION, STATE, Fields
from lightning_rl.multiagent import joint
from lightning_rl.multiagent.spaces import team_of
from lightning_rl.policy.policy import BasePolicy, Behaviour, Policy
from lightning_rl.specs import EnvSpec, Key


class TeamPolicy(BasePolicy):
    """Each env's state is that of all its agents, side by side.

    Args:
        spec: The spaces of the env's joint rows.
        members: Each role's policy, by what it sees.
        with_rivals: Whether to hold a second set of policies, for the agents that a past self plays.
    """

    def __init__(self, spec: EnvSpec, members: Mapping[joint.RoleView, Policy], with_rivals: bool) -> None:
        super().__init__()
        team = team_of(spec)
        self.spec, self._turn_based = spec, team.turn_based
        by_role = {view.name: (view, policy) for view, policy in members.items()}
        self.readers = [joint.RoleReader(by_role[role][0], agents) for role, agents in team.agents.items()]
        self.policies = [by_role[role][1] for role in team.agents]
        self.learners = nn.ModuleList(self.policies)
        self.rivals = copy.deepcopy(self.learners).requires_grad_(False) if with_rivals else None
        pairs = list(zip(self.readers, self.policies, strict=True))
        self._sizes = {
            STATE: [reader.size * policy.state_size for reader, policy in pairs],
            EXPLORATION: [reader.size * (policy.exploration_size or 0) for reader, policy in pairs],
        }
        self.state_size = sum(self._sizes[STATE])
        has_explorer = any(policy.explorer for policy in self.policies)
        self.exploration_size = sum(self._sizes[EXPLORATION]) if has_explorer else None

    def stored(self, log_prob: bool = False) -> dict[Key, tuple[int, ...]]:
        shapes: dict[Key, tuple[int, ...]] = {STATE: (self.state_size,)} if self.state_size else {}
        for reader, policy in zip(self.readers, self.policies, strict=True):
            own = {key: shape for key, shape in policy.stored(log_prob).items() if key != STATE}
            shapes |= {(joint.ROLES, reader.name, *key): (reader.size, *shape) for key, shape in own.items()}
        return shapes

    def states(self, fields: Fields, number: int) -> Fields:
        """The `[..., agents, size]` states of the role with this number."""
        policy, count = self.policies[number], self.readers[number].size
        sizes = {STATE: policy.state_size or None, EXPLORATION: policy.exploration_size}
        return {
            key: fields[key].split(self._sizes[key], -1)[number].unflatten(-1, (count, size))
            for key, size in sizes.items()
            if size is not None and key in fields
        }

    def forward(self, inputs: Fields, behaviour: Behaviour, log_prob: bool = False) -> Fields:
        """The actions of agents that are not to move mean nothing."""
        outputs: Fields = {}
        states: dict[Key, list[Tensor]] = {}
        for number, reader in enumerate(self.readers):
            status = reader.own(inputs, joint.STATUS)
            acts, done = (
                status[..., joint.ACTS, None],
                status[..., joint.TERMINATED] | status[..., joint.TRUNCATED],
            )
            old = {
                key: state.masked_fill(done[..., None], 0)
                for key, state in self.states(inputs, number).items()
            }
            for key, value in self._choose(number, reader(inputs) | old, status, behaviour, log_prob).items():
                if key in old:
                    states.setdefault(key, []).append(torch.where(acts, value, old[key]).flatten(1))
                else:
                    base = (
                        ("action", reader.name, *key[1:])
                        if key[0] == "action"
                        else (joint.ROLES, reader.name, *key)
                    )
                    outputs[base] = value
        return outputs | {key: torch.cat(parts, 1) for key, parts in states.items()}

    def _choose(
        self, number: int, inputs: Fields, status: Tensor, behaviour: Behaviour, log_prob: bool
    ) -> Fields:
        envs, count = status.shape[:2]
        inputs = inputs | {(joint.STATUS,): status}
        if self._turn_based:  # Only the mover's row is worth a forward pass.
            at = torch.arange(envs, device=status.device), status[..., joint.ACTS].long().argmax(1)
            rows = {key: value[at] for key, value in inputs.items()}
        else:
            rows = {key: value.flatten(0, 1) for key, value in inputs.items()}
        is_rival = rows.pop((joint.STATUS,))[:, joint.RIVAL]
        chosen = self.policies[number].forward(rows, behaviour, log_prob)
        if self.rivals is not None:
            for key, value in self.rivals[number].forward(rows, behaviour).items():
                chosen[key] = torch.where(is_rival.view(-1, *[1] * (value.ndim - 1)), value, chosen[key])
        if self._turn_based:
            return {
                key: value[:, None].expand(envs, count, *value.shape[1:]) for key, value in chosen.items()
            }
        return {key: value.unflatten(0, (envs, count)) for key, value in chosen.items()}
