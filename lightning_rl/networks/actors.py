"""Ways to act that keep state for each env."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from lightning_rl.core.fields import Step
from lightning_rl.networks.distributions import Action, Distribution


class Decision(NamedTuple):
    """What a `StatefulActor` returns for one step of `rows` envs.

    Attributes:
        action: `[rows, ...]` in the env's units, nested as the action space is.
        state: `[rows, state_size]`, which the next step gets as `actor_state`.
        extras: `[rows, *shape]` for each of the actor's `extras`.
    """

    action: Action
    state: Tensor
    extras: Mapping[str, Tensor] = {}


class StatefulActor(nn.Module):
    """An actor that keeps state, reads its previous action, or has more to store than its action.

    Return one from `build`. Workers, buffers, checkpoints, `act` and exports then carry its state. Beside
    the observation, its step has the keys below, and so has each row of a minibatch.

    | Key | Holds |
    |---|---|
    | `actor_state` | `[rows, state_size]`; zero at the start of an episode. |
    | `previous_action` | The action before, random ones included; zero at the start of an episode. |
    | `is_first` | `[rows, 1]`, true at the start of an episode. |

    Attributes:
        state_size: How many numbers it keeps for each env.
        extras: The names and shapes of further floats that are stored with each row.
    """

    state_size: int = 0
    extras: Mapping[str, tuple[int, ...]] = {}

    def act(self, step: Step, *, explore: bool) -> Decision:
        """Choose each env's action. In warm-up this runs too, and a random action replaces its own."""
        raise NotImplementedError


class Explorer(nn.Module):
    """Replaces the sampling of an actor's distribution while the agent explores.

    Attributes:
        state_size: How many numbers it keeps for each env. They are zero at the start of an episode.
    """

    state_size: int = 0

    def forward(self, distribution: Distribution, state: Tensor) -> tuple[Action, Tensor]:
        """The actions, and the `[rows, state_size]` state for the next step."""
        raise NotImplementedError
