"""What is stored for each agent, against rows that were worked out by hand."""

import pytest
import torch

from lightning_rl import DQN, PPO, ClipReward, Postproc
from lightning_rl.multiagent.turns import Turns
from tests.helpers import fit
from tests.multiagent.games import Shifts, ThreeMoves, number

KEYS = [
    "observation",
    ("next", "reward"),
    ("next", "observation"),
    ("next", "terminated"),
    ("next", "truncated"),
]
pytestmark = pytest.mark.filterwarnings("ignore:learning_starts is not below")


def table(fields, role, keys=KEYS):
    """The distinct real rows of a role."""
    own = {key[2:]: value for key, value in fields.items() if key[:2] == ("roles", role)}
    valid = own["valid",].flatten()
    columns = [own[key if isinstance(key, tuple) else (key,)].flatten()[valid].tolist() for key in keys]
    return sorted(set(zip(*columns, strict=True)))


def stored(env, agent=None, frames=24, **options):
    data, fitted = fit(agent or DQN(hidden=[4], gamma=0.5), env, frames, learning_starts=frames, **options)
    ring = data.buffer.ring
    index = [ring.index(lane, at) for lane in range(ring.num_envs) for at in range(ring.head[lane])]
    return data.buffer.storage.read(torch.tensor(index).numpy()), fitted.callback_metrics


@pytest.mark.parametrize("cycle", [1, 2, 5, 24])
@pytest.mark.parametrize("is_cut", [False, True])
def test_a_game_of_three_moves(cycle, is_cut):
    rows, logged = stored(lambda: ThreeMoves(is_cut), frames_per_cycle=cycle, self_play=False)
    # The moves pay (1, 2), (4, 8) and (16, -32). The 2 comes before any move of the second player.
    end = (not is_cut, is_cut)
    assert table(rows, "player") == [(0, 1 + 4, 2, False, False), (2, 16, 3, *end), (11, 8 - 32, 13, *end)]
    assert len(rows["next", "reward"]) == 24
    assert (logged["train/return"], logged["train/length"]) == (21 - 22, 3)


@pytest.mark.parametrize("cycle", [2, 4, 14])
def test_n_step_rows_join_a_players_own_moves(cycle):
    agent = DQN(hidden=[4], gamma=0.5, n_step=2)
    rows, _ = stored(ThreeMoves, agent, 56, num_envs=2, frames_per_cycle=cycle, self_play=False)
    found = table(rows, "player", [*KEYS[:4], "discount"])
    assert found == [(0, 5 + 0.5 * 16, 3, True, 0.25), (2, 16, 3, True, 0.5), (11, -24, 13, True, 0.5)]


def test_unlike_players_keep_their_own_rows():
    rows, logged = stored(lambda: ThreeMoves(names=["white", "black"]), self_play=False)
    assert [row[:3] for row in table(rows, "white")] == [(0, 5, 2), (2, 16, 3)]
    assert [row[:3] for row in table(rows, "black")] == [(11, -24, 13)]
    assert (logged["train/white/return"], logged["train/black/return"]) == (21, -22)


def test_a_fixed_players_moves_are_no_frames_and_no_rows():
    rows, logged = stored(ThreeMoves, players={"player_0": "random"})
    assert table(rows, "player") == [(11, -24, 13, True, False)]
    assert (logged["train/return"], logged["train/length"]) == (-22, 1)


def test_a_past_selfs_moves_are_not_learnt_from():
    rows, logged = stored(ThreeMoves, frames=300, self_play={"latest": 0})
    first, second = (int((rows["roles", "player", "observation"] == seen).sum()) for seen in (0, 11))
    assert first + second == 100  # One seat of each game.
    assert min(first, second) > 30
    assert (logged["train/player_0/return"], logged["train/player_1/return"]) == (21, -22)


@pytest.mark.parametrize("cycle", [1, 3, 24])
def test_agents_that_leave_and_join(cycle):
    rows, logged = stored(Shifts, frames_per_cycle=cycle, info_keys=["cost"])
    on, ended, cut = (False, False), (True, False), (False, True)
    assert table(rows, "worker", [*KEYS, ("next", "info", "cost")]) == [
        *[(0, 1, 1, *on, 0), (1, 2, 2, *ended, 0)],
        *[(10, 11, 11, *on, 1), (11, 12, 12, *on, 1), (12, 13, 13, *on, 1), (13, 14, 14, *cut, 1)],
        *[(22, 23, 23, *on, 2), (23, 24, 24, *cut, 2)],
    ]
    assert logged["train/return"] == logged["train/worker/return"] == 3 + 50 + 47
    assert (logged["train/length"], logged["train/cost"]) == (4, 1.5)


def test_a_postproc_step_changes_each_agents_reward():
    rows, logged = stored(Shifts, postproc=[ClipReward])
    assert {row[1] for row in table(rows, "worker")} == {1}
    assert logged["train/return"] == 100


def advantages(env, frames, cycle, **options):
    """Of the last rollout, by observation, where every value is 1."""

    class Even(PPO):
        def build(self, networks):
            actor = super().build(networks)
            self.critic.register_forward_hook(lambda *hooked: 0 * hooked[2] + 1)
            return actor

    agent = Even(gamma=0.5, gae_lambda=1, lr=0, hidden=[4])
    data, _ = fit(agent, env, frames, frames_per_cycle=cycle, batch_size=cycle, passes=1, **options)
    return dict(table(data.buffer._rows, *agent.role_team.members, ["observation", "advantage"]))


def test_advantages_stop_where_an_agent_leaves():
    found = advantages(Shifts, 4, 4)
    assert [found[0], found[1]] == [1 + 0.5 * 2 - 1, 2 - 1]
    assert [found[22], found[23]] == [23 + 0.5 * 24 + 0.25 - 1, 24 + 0.5 - 1]
    assert found[10] == 11 + 12 / 2 + 13 / 4 + 14 / 8 + 1 / 16 - 1


def test_advantages_follow_a_players_own_moves_across_rollouts():
    assert advantages(ThreeMoves, 3, 3, self_play=False) == {0: 5 + 0.5 * 16 - 1, 2: 15, 11: -25}
    # A rollout that ends after two moves has one transition, which bootstraps. The next has the others.
    assert advantages(ThreeMoves, 2, 2, self_play=False) == {0: 5 + 0.5 - 1}
    assert advantages(ThreeMoves, 4, 2, self_play=False) == {2: 15, 11: -25}


@pytest.mark.parametrize("cycle", [1, 4, 12])
def test_the_scale_of_rewards_discounts_once_for_each_own_move(cycle):
    agent = DQN(hidden=[4], gamma=0.5, normalize_rewards=True)
    stored(ThreeMoves, agent, 12, frames_per_cycle=cycle, self_play=False)
    assert agent.reward_normalizer.count == 12
    assert agent.reward_normalizer.mean.item() == pytest.approx((5 + (2.5 + 16) - 24) / 3)


@pytest.mark.parametrize("has_state", [True, False])
def test_the_global_state_is_the_envs_or_else_all_observations(has_state):
    class Seen(Postproc):
        def __call__(self, chunk):
            found.append(chunk)
            return chunk

    class Stateless(Shifts):
        def state(self):
            raise NotImplementedError

    found, agent = [], PPO(central_critic=True, agent_index=True, hidden=[4])
    fit(agent, Shifts if has_state else Stateless, 4, frames_per_cycle=4, postproc=[Seen])
    now, following = found[0]["observation"], found[0]["next", "observation"]
    assert now["agent_index"][:, 0].tolist() == [0, 1, 2]
    expected = [[100], [101], [102], [103], [104]]
    expected = expected if has_state else [[0, 10, 0], [1, 11, 0], [2, 12, 22], [0, 13, 23], [0, 14, 24]]
    assert now["global_state"][1].tolist() == expected[:-1]
    assert following["global_state"][1].tolist() == expected[1:]
    assert agent.act({"worker_2": number(0)}).keys() == {"worker_2"}


def test_a_game_that_is_cut_off_truncates_the_last_transition():
    flags = torch.tensor([[False, True, False, False, True]])
    no = torch.zeros(1, 5, 1, dtype=torch.bool)
    steps = {("observation",): torch.arange(5.0).view(1, 5, 1), ("valid",): flags[..., None]}
    steps |= {("next", "reward"): torch.ones(1, 5, 1), ("next", "terminated"): no, ("next", "truncated"): no}
    moves, ends = torch.tensor([[1, 0, 1, 1, 0]]).bool(), torch.tensor([[0, 0, 1, 0, 0]]).bool()
    rows = Turns()(steps, moves, ends, 3)
    assert rows["observation",][rows["valid",]].tolist() == [0, 3]
    assert rows["next", "truncated"].flatten().tolist() == [False, True, False]
    assert rows["next", "reward"].flatten().tolist() == [0, 1, 1]
