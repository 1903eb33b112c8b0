"""BC, TD3+BC and IQL on datasets whose right values and actions are known."""

import pytest
import torch

from lightning_rl import BC, IQL, TD3BC
from lightning_rl.losses.offline import expectile_error
from tests import toys
from tests.helpers import SMALL, fit, score
from tests.toys import episodes


def test_expectile_error():
    assert expectile_error(torch.tensor([2.0, -2]), 0.75).tolist() == [3, 1]


def test_cloning_copies_the_data_and_the_others_improve_on_it():
    def result(cls):
        options = {"dataset": list(episodes(toys.Match(True))), "batch_size": 64}
        return score(cls(lr=1e-2, **SMALL), lambda: toys.Match(True), 400, **options)

    assert abs(result(BC)) < 0.2
    assert min(result(IQL), result(TD3BC)) > 0.6
    good = [episode for episode in episodes(toys.Match()) if episode.rewards[0]]
    assert score(BC(lr=1e-2, **SMALL), toys.Match, 100, dataset=good) == 1


@pytest.mark.parametrize("cls", [IQL, TD3BC])
@pytest.mark.parametrize(("truncate", "value"), [(False, 1), (True, 2)])
def test_truncation_bootstraps_and_termination_does_not(cls, truncate, value):
    agent, env = cls(lr=1e-2, gamma=0.5, tau=0.2, **SMALL), toys.Still(truncate, True)
    data, _ = fit(agent, lambda: env, 300, dataset=list(episodes(env, 50)), batch_size=32)
    batch = agent.prepare(data.buffer.sample(50))
    assert agent.critic(batch, batch["action"]).mean().item() == pytest.approx(value, abs=0.15)
