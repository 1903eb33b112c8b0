"""All of an agent that the data side gets."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch
from tensordict import TensorDict

from lightning_rl.core.ranks import Ranks
from lightning_rl.multiagent.joint import RoleView
from lightning_rl.multiagent.policy import AnyPolicy, TeamPolicy
from lightning_rl.needs import Criterion, Needs
from lightning_rl.policy.policy import Policy
from lightning_rl.specs import EnvSpec

#: Agents with fewer parameters act faster on a CPU than on a GPU, and gain little from threads.
SMALL = 1_000_000


@dataclasses.dataclass(frozen=True)
class AgentView:
    """An agent that has its networks and is on its device.

    Attributes:
        needs: What it asks of its data.
        policy: What acts.
        postproc: Makes its own steps, which follow the user's.
        device: Where it learns.
        dtype: Its type of floats.
        compiled: Whether acting is to be compiled.
        is_small: See the function.
        frames: The frames that it has been trained for.
        is_warm: Whether its policy is to act during warm-up.
        criteria: What its evaluation episodes are measured by, beside the return.
        roles: With several agents: a view of each role, by what it sees.
    """

    needs: Needs
    policy: Policy
    postproc: Callable[[Ranks], Sequence[Callable[[TensorDict], TensorDict]]]
    device: torch.device
    dtype: torch.dtype
    compiled: bool
    is_small: bool
    frames: int
    is_warm: bool
    criteria: Sequence[Criterion] = ()
    roles: Mapping[RoleView, "AgentView"] = dataclasses.field(default_factory=dict)

    def policy_for(self, spec: EnvSpec, *, with_rivals: bool = False) -> AnyPolicy:
        """What acts in an env with these spaces."""
        if spec.team is None:
            return self.policy
        return TeamPolicy(spec, {role: view.policy for role, view in self.roles.items()}, with_rivals)


def is_small(networks: torch.nn.Module) -> bool:
    """Whether there is no convolution, and fewer than `SMALL` parameters are trained."""
    convolves = any(isinstance(module, torch.nn.Conv2d) for module in networks.modules())
    return not convolves and sum(p.numel() for p in networks.parameters() if p.requires_grad) < SMALL
