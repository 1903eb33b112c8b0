"""In SAME_STEP mode, a batch of final observations counts only for the envs that ended."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl import RLError
from lightning_rl.envs.adapters import open_envs
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.envs.layout import Layout

NAN, SET = np.nan, spaces.Sequence(spaces.Box(0, 9, (1,)))
PAIR = spaces.Tuple([spaces.Discrete(9)] * 2)
#: A space, a batch of two observations, and a final batch with some value for the second env.
FORMS = {
    "arrays": (spaces.Discrete(9), np.ones(2, int), lambda x: np.array([NAN, x])),
    "tensors": (spaces.Discrete(9), torch.ones(2).long(), lambda x: torch.tensor([NAN, x])),
    "tuple": (PAIR, (np.ones(2, int),) * 2, lambda x: (np.array([NAN, x]), np.array([NAN, 0]))),
    "items": (SET, torch.ones(2, 1, 1), lambda x: torch.tensor([[[NAN]], [[x]]])),
    "list of items": (SET, [[[1.0]], [[1.0]]], lambda x: [None, [[x]]]),
    "graph": (
        spaces.Graph(SET.feature_space, None),
        spaces.GraphInstance(np.ones((2, 1, 1)), None, None),
        lambda x: spaces.GraphInstance(np.array([[[NAN]], [[x]]]), None, None),
    ),
}


class SecondEnds(VectorEnv):
    """The second env ends if its action is 1."""

    num_envs, single_action_space = 2, spaces.Discrete(2)

    def __init__(self, space, seen, final):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.seen, self.final = space, seen, final

    def reset(self, *, seed=None, options=None):
        return self.seen, {}

    def step(self, actions):
        return self.seen, np.zeros(2), actions == 1, False, {"final_obs": self.final}


def next_observations(form, final, action):
    space, seen, batch = FORMS[form]
    factory = EnvFactory(env := SecondEnds(space, seen, batch(final)))
    envs = open_envs(factory, Layout(factory.spec_of(env)), 2)
    envs.reset([0, 0])
    envs.row["action",][1] = action
    envs.step()
    row = envs.row | envs.ragged()
    return (
        row[min(key for key in row if key[:2] == ("next", "observation") and "edges" not in key)]
        .flatten()
        .tolist()
    )


@pytest.mark.parametrize("form", FORMS)
def test_the_rows_of_envs_that_go_on_may_hold_anything(form):
    assert next_observations(form, NAN, action=0) == [1, 1]
    assert next_observations(form, 5.0, action=1) == [1, 5]
    with pytest.raises(RLError, match=r"(?i)nan") as caught:
        next_observations(form, NAN, action=1)
    assert caught.value.env == 1
