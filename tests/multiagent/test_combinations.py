import pathlib

import pytest

from lightning_rl import DQN
from tests.helpers import REPLAY, SMALL, assert_same, fit, mostly_slow, python
from tests.internals import pool_of
from tests.multiagent.combinations import CASES, check
from tests.multiagent.games import Crowd, Nim


@pytest.mark.parametrize("case", mostly_slow(CASES, ["qmix", "self-play", "fixed-players"]))
def test_a_run_resumes_exactly_and_can_be_used(case):
    if "ranks" in CASES[case][2]:
        code = "from tests.multiagent.combinations import check\n"
        code += f"if __name__ == '__main__':\n    check({case!r})\n"
        pathlib.Path("case.py").write_text(code)
        python("case.py")
    else:
        check(case)
    assert pathlib.Path("half.ckpt").exists()


@pytest.mark.slow
def test_workers_give_the_inline_weights():
    agents = [DQN(**SMALL), DQN(**SMALL)]
    for workers, agent in enumerate(agents):
        fit(agent, Crowd, 120, num_envs=2, workers=workers, players={"pilot": "random"}, **REPLAY)
    assert_same(agents[0], agents[1])


def test_replay_and_pool_outlast_a_change_in_the_number_of_envs():
    options = REPLAY | {"self_play": {"pool": 3, "every": 20}}
    before, fitted = fit(DQN(n_step=2, **SMALL), Nim, 120, num_envs=2, **options)
    fitted.save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="not exact"):
        after, _ = fit(DQN(n_step=2, **SMALL), Nim, 124, "a.ckpt", num_envs=4, **options)
    assert len(after.buffer) >= len(before.buffer) > 60
    assert [past["rating"] for past in pool_of(after).past] == [p["rating"] for p in pool_of(before).past]
    assert len(pool_of(after).past) == 3


def test_turning_self_play_off_on_a_resume_starts_new_games():
    fit(DQN(**SMALL), Nim, 60, **REPLAY)[1].save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="not exact"):
        data, _ = fit(DQN(**SMALL), Nim, 80, "a.ckpt", self_play=False, **REPLAY)
    assert pool_of(data) is None
