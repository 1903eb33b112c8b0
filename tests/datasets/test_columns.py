"""A column that plainly has a meaning is used, or a message asks about it."""

import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from lightning_rl import BC, DQN, PPO, Imitation, Lagrangian, RLError, RLModule
from lightning_rl.specs import Space
from tests.helpers import ROLLOUT, SMALL, fit, read_log, rows

STEPS = {"observation": [0, 1, 2, 3, 4, 5], "action": [0, 1] * 3, "reward": [1, 2, 3, 4, 5, 6]}
EPISODES = STEPS | {"episode": [0, 0, 0, 1, 1, 1]}
ENDS, FIRST_END, SECOND_END = [0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]


def learnt(table, **columns):
    """The rewards that are learnt from, and those of them on which an episode terminates."""
    found = read_log(table, columns, {}, torch.float32).learnable()
    rewards = found.column(("next", "reward"))
    return rewards.flatten().tolist(), rewards[found.column(("next", "terminated"))].tolist()


@pytest.mark.parametrize("name", ["Terminated", "TERMINALS", "terminal", "Is Terminal"])
def test_usual_names_in_any_spelling(name):
    assert learnt(EPISODES | {name: ENDS}) == ([1, 2, 3, 4, 5, 6], [3, 6])
    assert learnt(STEPS | {name: SECOND_END, "EpisodeID": [0, 1] * 3}) == ([1, 3, 2, 4, 6], [6])


def test_done_is_used_if_another_flag_explains_it():
    table, expected = STEPS | {"Done": ENDS}, ([1, 2, 4, 5, 6], [6])
    assert learnt(table | {"terminated": SECOND_END}) == learnt(table | {"timeouts": FIRST_END}) == expected
    with pytest.raises(RLError, match="what done means"):
        learnt(table | EPISODES)
    assert learnt(table, terminated="done") == ([1, 2, 3, 4, 5, 6], [3, 6])
    assert learnt(table, truncated="done") == learnt(table | EPISODES, terminated=None) == ([1, 2, 4, 5], [])


def test_a_time_that_contradicts_the_order_is_asked_about():
    assert learnt(EPISODES | {"Step": [0, 1, 2] * 2}) == learnt(EPISODES | {"day": ["Mon", "Tue"] * 3})
    backwards = EPISODES | {"Date": ["2025-01-03", "2025-01-02", "2025-01-01"] * 2}
    with pytest.raises(RLError, match=r"row 1 .*column date: it is earlier.*set time to date"):
        learnt(backwards)
    assert (learnt(backwards, time="date")[0], learnt(backwards, time=None)[0]) == (
        [3, 2, 6, 5],
        [1, 2, 4, 5],
    )


def test_a_next_observation_that_contradicts_the_next_row_is_asked_about():
    table = EPISODES | {"x": STEPS["observation"]}
    assert learnt(table | {"next_x": [1, 2, 9, 4, 5, 9]}, observation="x") == learnt(table)
    with pytest.raises(RLError, match=r"row 1 .*column next_x: it is not the next row's x"):
        learnt(table | {"next_x": [1, 7, 9, 4, 5, 9]}, observation="x")


def test_next_observations_number_their_texts_alike():
    table = EPISODES | {"observation": ["a", "b"] * 3, "next_observation": ["b", "a"] * 3}
    with pytest.raises(RLError, match="next_observation must have the same categories as observation"):
        learnt(table, categories={"next_observation": ["b", "a"]})


def test_a_mask_is_used_and_must_allow_the_action():
    masks = np.eye(2)[STEPS["action"]]
    found = read_log(EPISODES | {"action_mask": masks}, {}, {}, torch.float32)
    assert found.column(("action_mask",)).tolist() == masks.tolist()
    with pytest.raises(RLError, match=r"row 0 .*action_mask forbids this action"):
        learnt(EPISODES | {"action_mask": 1 - masks})


def test_a_log_loses_neither_most_rows_nor_its_final_rewards():
    with pytest.raises(RLError, match=r"83% of the rows.*terminated column"):
        learnt(STEPS | {"episode": [0, 0, 1, 2, 3, 4]})
    with pytest.raises(RLError, match=r"100% of the rewards.*terminated column"):
        learnt(EPISODES | {"reward": ENDS})
    assert learnt(EPISODES | {"reward": ENDS}, terminated=None) == ([0, 0, 0, 0], [])


POLES = STEPS | {"observation": np.zeros((6, 4)), "terminated": ENDS}


def episodes(**infos):
    flags = {"terminations": SECOND_END, "truncations": [0] * 6}
    steps = {"observations": np.zeros((7, 4)), "actions": STEPS["action"], "rewards": STEPS["reward"]}
    return [types.SimpleNamespace(**steps, **flags, infos=infos)]


class Free(CartPoleEnv):
    def step(self, action):
        return *super().step(action)[:4], {"cost": 0}


def test_logged_rows_have_their_cost():
    def costs(dataset):
        data, _ = fit(DQN(extensions=[Lagrangian()], **SMALL), Free, 2, dataset=dataset, batch_size=4)
        return rows(data)["next", "info", "cost"][:6].flatten().tolist()

    cost = [0, 2, 0, 1, 0, 3]
    assert costs(POLES | {"Cost": cost}) == costs(POLES | {"infos/cost": cost}) == cost
    assert costs(episodes(cost=np.array([9, *cost]))) == cost
    for dataset in (POLES, episodes()):
        with pytest.raises(RLError, match=r"no (column )?cost.*the agent needs that number"):
            costs(dataset)


def test_an_episode_with_a_fraction_as_a_discrete_action():
    (episode,) = episodes()
    episode.actions = [0, 0.5] * 3
    with pytest.raises(RLError, match=r"0\.5 in action.*in episode 0 at step 1"):
        fit(BC(**SMALL), "CartPole-v1", 2, dataset=[episode])


def test_imitation_takes_columns():
    np.savez("expert.npz", seen=np.ones((6, 4)), push=STEPS["action"], reward=ENDS, over=ENDS)
    part = Imitation("expert.npz", columns={"observation": "seen", "action": "push", "terminated": "over"})
    fit(PPO(extensions=[part], **SMALL), "CartPole-v1", 32, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    assert part.expert["action"].tolist() == STEPS["action"]
    assert next(iter(RLModule.load_from_checkpoint("a.ckpt").extensions)).columns == part.columns


def test_a_time_may_be_a_column_vector():
    days = np.array([2, 1, 0, 0, 1, 2])
    assert learnt(EPISODES | {"day": days[:, None]}, time="day") == ([3, 2, 4, 5], [])
    with pytest.raises(RLError, match="day must have one number in each row, not 2"):
        learnt(EPISODES | {"day": np.stack([days, days], 1)}, time="day")


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 300), (np.uint8, -1), (np.int16, 40_000)])
def test_an_observation_that_its_dtype_cannot_hold(dtype, value):
    known = {"observation": Space.of(spaces.Box(0, 3, (1,), dtype), "observation")}
    beyond_bounds = read_log(EPISODES, {}, known, torch.float32).column(("observation",))
    assert beyond_bounds.flatten().tolist() == STEPS["observation"]
    with pytest.raises(RLError, match=r"row 1 .*column observation: the value is not in the space"):
        read_log(EPISODES | {"observation": [0, value, 2, 3, 4, 5]}, {}, known, torch.float32)
