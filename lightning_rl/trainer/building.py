"""Making an agent's networks, for a single agent or for each role of a team."""

import copy
from typing import TYPE_CHECKING

from torch import nn

from lightning_rl.checkpoint import limits
from lightning_rl.errors import ConfigError
from lightning_rl.multiagent.joint import AGENT_INDEX, GLOBAL_STATE
from lightning_rl.multiagent.team import Team
from lightning_rl.networks.builder import Architecture, Networks
from lightning_rl.networks.normalizers import ObservationNormalizer
from lightning_rl.networks.target import Target
from lightning_rl.policy.policy import Policy
from lightning_rl.specs import EnvSpec, TeamSpec
from lightning_rl.trainer.extensions import Extensions

if TYPE_CHECKING:
    from lightning_rl.module import RLModule


def build(agent: "RLModule", spec: EnvSpec, architecture: Architecture) -> None:
    """Give an agent its `policy`, and any `role_team`."""
    agent.role_team = None
    if spec.team:
        _build_team(agent, spec.team, architecture)
        return
    asked = {"central_critic": agent.has_central_critic, "agent_index": agent.policy_arguments["agent_index"]}
    for name in (name for name, is_set in asked.items() if is_set):
        raise ConfigError(f"{name} applies to an env with several agents, and this has one.")
    _build_policy(agent, spec, spec, architecture)


def _build_team(agent: "RLModule", spec: TeamSpec, architecture: Architecture) -> None:
    if agent.all_needs().global_state and not spec.state:
        raise ConfigError("model: central_critic or QMIX needs a global state, and the weights have none.")
    agent.teammates = nn.ModuleList()  # The copies must not hold those of an earlier build.
    teammates = [copy.deepcopy(agent) for _ in range(len(spec.agents) - 1)]
    agent.teammates.extend(teammates)
    agent.role_team = team = Team(spec, [agent, *teammates], agent.policy_arguments["agent_index"])
    learning = {role: view.spec(learning=True) for role, view in team.views.items()}
    # The agent itself comes last, since its extensions may be for the whole team.
    for role, member in reversed(team.members.items()):
        view = team.views[role]
        acting = view.spec(learning=False)
        if member is not agent:
            member.spec, member.warm_start = acting, None
            member.extensions = Extensions(part for part in member.extensions if not part.for_team)
        added = [AGENT_INDEX[1]] * bool(view.indexed) + [GLOBAL_STATE[1]] * bool(view.state)
        try:
            own = architecture.for_role(learning[role], list(learning.values()), added)
            _build_policy(member, learning[role], acting, own)
        except ConfigError as error:
            raise ConfigError(f"{error} (In the role {role}.)") from error


def _build_policy(agent: "RLModule", learning: EnvSpec, acting: EnvSpec, architecture: Architecture) -> None:
    limits.check_spaces(learning, agent.size_limit)
    networks = Networks(learning, architecture)
    actor = agent.build(networks)
    if agent.has_central_critic and not networks.has_critic:
        raise ConfigError(
            f"central_critic: {type(agent).__name__} has no critic. For DQN, see the extension QMIX."
        )
    scope = agent.policy_arguments["normalize_observations"]
    normalizer = ObservationNormalizer(learning.observations if scope else {}, scope == "all")
    agent.policy = Policy(acting, normalizer, networks.trunk, actor)
    target = next((module for module in agent.own_modules() if isinstance(module, Target)), None)
    agent.trunk_target = target and networks.trunk and Target(networks.trunk, target.tau, target.every)
    agent.extensions.build(networks, agent.policy)
