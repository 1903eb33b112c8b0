"""Agents whose papers give a count of parameters."""

import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import (
    TDMPC2,
    XQC,
    DreamerV3,
)
from tests.helpers import (
    built,
)


def test_the_defaults_have_the_published_sizes():
    def millions(agent, observation):
        built(agent, observation, spaces.Box(-1, 1, (6,)))
        return sum(p.numel() for p in agent.parameters() if p.requires_grad) / 1e6

    states = spaces.Box(-1, 1, (24,))
    assert millions(XQC(), states) == pytest.approx(2, rel=0.1)
    assert millions(TDMPC2(), states) == pytest.approx(5, rel=0.1)
    assert millions(DreamerV3(), spaces.Box(0, 255, (64, 64, 3), np.uint8)) == pytest.approx(12, rel=0.2)
