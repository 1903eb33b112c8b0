"""A key that `info` never has stops the run, and one that it has now and then does not."""

import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from lightning_rl import DQN, PPO, Lagrangian, RLError
from tests.helpers import REPLAY, ROLLOUT, SMALL, data_for, fit, mostly_slow, rows, trainer
from tests.toys import Counter


class Costly(Counter):
    """Each step has a cost. Only step `wins_at` of the env's life has the key `won`."""

    def __init__(self, length=3, wins_at=-1):
        super().__init__(length)
        self.wins_at, self.steps = wins_at, 0

    def step(self, action):
        self.steps += 1
        info = {"cost": 1.0, "parts": {"speed": 2.0}} | ({"won": 1} if self.steps == self.wins_at else {})
        return *super().step(action)[:4], info


def vector(*makers):
    return lambda: VectorWrapper(SyncVectorEnv(makers, autoreset_mode="SameStep"))


WAYS = {
    "inline": {},
    "endless": {"env_kwargs": {"length": -1}},
    "vector": {"env": vector(Costly, Costly)},
    "repeat": {"action_repeat": 2},
    "workers": {"workers": 1},
    "asynchronous": {"asynchronous": True},
}


@pytest.mark.parametrize("way", mostly_slow(WAYS, ["inline", "endless", "vector", "repeat"]))
def test_a_misspelt_cost_key(way):
    agent = PPO(extensions=[Lagrangian(cost="costs")], **SMALL)
    with pytest.raises(RLError, match=r"no info\['costs'\].*has cost, .*parts\.speed\. Did you mean cost\?"):
        fit(agent, frames=64, **ROLLOUT | {"env": Costly} | WAYS[way])


@pytest.mark.parametrize(
    ("options", "frames"),
    [({"info_metrics": {"parts.sped": "mean"}}, "1,000"), ({"info_keys": ["cost", "fee"]}, "10,000")],
)
def test_a_long_run_stops_early(options, frames):
    sizes = {"frames_per_cycle": 1000, "batch_size": 1000, "passes": 1, "num_envs": 20}
    with pytest.raises(RLError, match=f"in {frames} frames"):
        fit(PPO(**SMALL), Costly, 50_000, **sizes | options)


@pytest.mark.parametrize("as_vector", [False, True])
def test_a_key_that_one_env_gives_once_is_zero_elsewhere(as_vector):
    makers = [Costly, lambda: Costly(wins_at=20)]
    env = vector(*makers) if as_vector else lambda: makers.pop(0)()
    data, _ = fit(DQN(**SMALL), env, 60, num_envs=2, info_keys=["won"], **REPLAY)
    assert rows(data)["next", "info", "won"].sum() == 1


def test_a_resume_remembers_that_a_key_has_come():
    options = REPLAY | {"info_keys": ["won"], "env_kwargs": {"wins_at": 20}}
    fit(DQN(**SMALL), Costly, 60, **options)[1].save_checkpoint("a.ckpt")
    options |= {"env_kwargs": {}, "val_episodes": 1}
    assert fit(DQN(**SMALL), Costly, 120, "a.ckpt", **options)[0].frames == 120


def test_a_test_refuses_a_misspelt_key_and_names_one_that_may_be_rare():
    with pytest.raises(RLError, match="Did you mean cost"):
        trainer().test(DQN(), data_for(Costly, 1, info_keys=["costs"]), verbose=False)
    with pytest.warns(UserWarning, match=r"no info\['won'\].*has cost, parts\.speed"):
        trainer().test(DQN(), data_for(Costly, 1, info_keys=["won"]), verbose=False)


def test_with_several_agents():
    games = pytest.importorskip("tests.multiagent.games", exc_type=ImportError)
    with pytest.raises(RLError, match=r"no info\['costs'\].*Did you mean cost\?"):
        fit(DQN(**SMALL), games.Shifts, 48, info_keys=["costs"], **REPLAY)
