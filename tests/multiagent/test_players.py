"""Roles, fixed players, opponents, the pool, and using the result."""

import numpy as np
import pytest
import torch
from gymnasium import Env, spaces

import lightning_rl
from lightning_rl import DQN, PPO, RLModule, record
from lightning_rl.collect.acting import tensors_of
from lightning_rl.multiagent.joint import OUTCOME
from tests.helpers import REPLAY, ROLLOUT, SMALL, assert_same, data_for, digest, fit, trainer, weights
from tests.internals import internals, pool_of
from tests.multiagent.games import (
    NUMBER,
    Apart,
    Crowd,
    InTurns,
    Nim,
    Opposed,
    Shifts,
    ThreeMoves,
    number,
    perfect_nim,
)


def roles(env, **options):
    return PPO(**SMALL).build_networks(data_for(env, 32, **options)).role_team.spec.agents


def test_roles_come_from_prefixes_or_from_the_user():
    assert roles(Crowd) == {"scout": ("scout_0", "scout_1", "scout_2"), "pilot": ("pilot_0",)}
    assert roles(Opposed, agent_roles={"both": ["left", "right"]}) == {"both": ("left", "right")}
    assert roles(Shifts, agent_roles={"late": ["worker_2"]}) == {
        "worker": ("worker_0", "worker_1"),
        "late": ("worker_2",),
    }
    assert roles(lambda: ThreeMoves(names=[0, 1])) == {"agent": (0, 1)}


def test_a_function_gets_what_it_asks_for():
    def pilot(observation, agent, action_mask, action_space, rng, state):
        state["steps"] = state.get("steps", 0) + 1
        calls.append((agent, observation["image"].shape, action_mask, action_space.n, state["steps"]))
        return rng.integers(3)

    calls = []
    fit(agent := PPO(**SMALL), Crowd, 64, players={"pilot": pilot}, **ROLLOUT)
    assert {call[:4] for call in calls} == {("pilot_0", (2, 6, 6), None, 3)}
    assert [call[4] for call in calls].count(1) > 5
    assert agent.act({"scout_0": number(0), "pilot_0": None}, action_mask={"scout_0": [0, 1, 0]}) == {
        "scout_0": 1
    }


def always(action):
    """A saved agent for `Apart` that always takes one action."""
    agent = PPO(**SMALL)
    _, fitted = fit(agent, Apart, 32, **ROLLOUT)
    with torch.no_grad():
        [*agent.actor.parameters()][-1][action] = 100
    fitted.save_checkpoint("always.ckpt")
    return "always.ckpt"


@pytest.mark.parametrize("action", [0, 1])
def test_a_checkpoint_plays_an_agent(action):
    fit(agent := PPO(lr=1e-2, **SMALL), Apart, 256, players={"twin_1": always(action)}, **ROLLOUT)
    assert agent.act({"twin_0": number(0)}) == {"twin_0": 1 - action}


def test_validation_takes_every_seat_equally_often_against_each_opponent():
    def watching(observation, agent):
        seats.append(agent)
        return 0

    seats, others = [], {"lucky": {"opponent": "random"}, "watched": {"opponent": watching}}
    _, fitted = fit(PPO(**SMALL), ThreeMoves, 32, val_episodes=5, val_envs=others, **ROLLOUT)
    assert (seats.count("player_0"), seats.count("player_1")) == (2 * 3, 3)
    logged = fitted.callback_metrics
    assert (logged["val/watched/player_0/return"], logged["val/watched/player_1/return"]) == (21, -22)
    assert logged["val/return"] == -0.5


def test_without_self_play_validation_plays_all_seats():
    _, fitted = fit(PPO(**SMALL), ThreeMoves, 32, val_episodes=1, self_play=False, **ROLLOUT)
    assert fitted.callback_metrics["val/return"] == -1
    assert "self_play/rating" not in fitted.callback_metrics


def test_an_opponent_may_end_the_game_before_the_first_move():
    class Resigns(InTurns):
        def observe(self, agent):
            return number(0)

        def play(self, mover, action):
            return (-1, 1), True

    _, fitted = fit(PPO(**SMALL), Resigns, 32, val_episodes=2, **ROLLOUT)
    assert fitted.callback_metrics["val/player_1/return"] == 1


def test_an_env_object_trains_and_validates():
    data, fitted = fit(
        PPO(**SMALL),
        ThreeMoves(),
        64,
        val_episodes=2,
        frames_per_epoch=32,
        self_play={"latest": 1},
        **ROLLOUT,
    )
    assert (fitted.callback_metrics["train/return"], fitted.callback_metrics["val/return"]) == (-1, -0.5)
    assert data.frames == 64


def test_the_pool_is_bounded_and_its_members_play_with_their_own_weights():
    class Watch(lightning_rl.Extension):
        def on_cycle_end(self, cycle):
            pipeline = internals(self.agent.trainer.datamodule).pipeline
            learnt.append(weights(self.agent.policy))
            seated.append(weights(pipeline.source.acting._learnt.rivals))

    learnt, seated = [], []
    agent = PPO(extensions=[Watch()], **SMALL).build_networks(data_for(Nim, 32))
    learnt.append(weights(agent.policy))
    data, _ = fit(agent, Nim, 640, self_play={"pool": 3, "every": 32}, **ROLLOUT)
    ages = [
        cycle - [torch.equal(old, rival) for old in learnt].index(True) for cycle, rival in enumerate(seated)
    ]
    assert set(ages) == {0, 1, 2}
    assert len(pool_of(data).past) == 3
    assert torch.equal(tensors_of(agent.policy)[0], tensors_of(pool_of(data)._learners)[0])


def test_a_past_self_takes_the_other_seat():
    class Duel(InTurns):
        def observe(self, agent):
            return number(0)

        def play(self, mover, action):
            games[-1].append(int(action))
            return (0, 0), self.time == 1

        def begin(self):
            games.append([])

    class Switch(lightning_rl.Extension):
        def on_cycle_end(self, cycle):
            [*self.agent.actor.parameters()][-1].copy_(torch.tensor([0, 100]))
            if cycle.frames == 32:
                del games[:-1]

    games = []
    agent = PPO(extensions=[Switch()], **SMALL).build_networks(data_for(Duel, 32))
    [*agent.actor.parameters()][-1].data.copy_(torch.tensor([100, 0]))
    fit(agent, Duel, 128, self_play={"every": 1000}, **ROLLOUT)
    assert {tuple(game) for game in games[1:-1]} == {(1, 1), (0, 1), (1, 0)}


def test_the_rating_is_elo():
    data, _ = fit(PPO(**SMALL), Nim, 32, self_play={"every": 1000}, **ROLLOUT)
    pool, ranks = pool_of(data), internals(data).pipeline.ranks
    pool.rating = 400 * np.log10(3)  # It is expected to score 3 of 4 against the first self.
    pool.advance({("next", *OUTCOME): torch.tensor([[[1, 1], [0, 0], [1, 0.5], [1, 0]]])}, 32, 33, ranks)
    assert pool.rating == pytest.approx(400 * np.log10(3) + 8 * (1.5 - 3 * 0.75))


def test_a_game_is_won_by_the_higher_return():
    data, _ = fit(PPO(**SMALL), ThreeMoves, 33, self_play={"latest": 0}, frames_per_cycle=33, batch_size=11)
    first_seats = int((data.buffer._rows["roles", "player", "observation"] == 0).sum())
    assert pool_of(data).rating == pytest.approx(8 * (first_seats - 11 / 2))


def test_a_team_is_tested_with_some_of_its_agents_replaced():
    fit(agent := PPO(agent_index=True, **SMALL), Shifts, 32, **ROLLOUT)
    (tested,) = trainer().test(agent, data_for(Shifts, 32, players={"worker_1": "random"}), verbose=False)
    assert tested["test/return"] == 3 + 47


@pytest.mark.parametrize(
    ("was_central", "is_central"), [(False, False), (True, True), (False, True), (True, False)]
)
def test_each_role_starts_from_its_own_policy(was_central, is_central):
    options = {"agent_index": True, "normalize_observations": True, "central_critic": was_central}
    _, fitted = fit(first := PPO(**options, **SMALL), Crowd, 32, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    second = PPO(init_from="a.ckpt", central_critic=is_central).build_networks(data_for(Crowd, 32))
    for ours, theirs in zip(second.role_agents, first.role_agents, strict=True):
        assert_same(ours.actor, theirs.actor)


def test_keys_and_encoders_apply_to_the_roles_that_have_them():
    agent = PPO(encoders={"image": "MLPEncoder"}, actor_keys=["image"], agent_index=True, **SMALL)
    scout, pilot = agent.build_networks(data_for(Crowd, 32)).role_agents
    assert (scout.actor.network.encoder.size, pilot.actor.network.encoder.size) == (1 + 3, 64)
    assert pilot.critic.encoder.size == 64 + 3


def test_rates_by_part_reach_every_role():
    agent = PPO(lr_by_part={"critic": 0}, **SMALL).build_networks(data_for(Opposed, 32))
    before = [(digest(member.actor), digest(member.critic)) for member in agent.role_agents]
    fit(agent, Opposed, 32, **ROLLOUT)
    after = [(digest(member.actor), digest(member.critic)) for member in agent.role_agents]
    assert [(a[0] == b[0], a[1] == b[1]) for a, b in zip(before, after, strict=True)] == [(False, True)] * 2


def test_calls_reach_the_env():
    class Call(lightning_rl.Extension):
        def on_cycle_end(self, cycle):
            results.append(self.agent.trainer.datamodule.call_envs("look", 1))

    results = []
    fit(PPO(extensions=[Call()], **SMALL), Nim, 32, **ROLLOUT)
    assert results[0][0]["stones"] == 1


def test_a_video_has_a_picture_for_each_step():
    imageio = pytest.importorskip("imageio.v2")
    _, fitted = fit(DQN(**SMALL), Crowd, 64, players={"pilot": "random"}, **REPLAY)
    fitted.save_checkpoint("a.ckpt")
    record("a.ckpt", "a.gif", env=Crowd, max_steps=3)
    assert [picture[0, 0, 0] for picture in imageio.mimread("a.gif")] == [0, 30, 60, 90]


def test_a_registered_game_needs_only_its_checkpoint():
    pytest.importorskip("pygame")
    _, fitted = fit(PPO(**SMALL), "classic/connect_four-v3", 32, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    record("a.ckpt", "a.gif", max_steps=2)
    from examples import connect_four

    answers = iter(["", "9", "x", *"1234567" * 42])
    ending = connect_four.play(RLModule.load_from_checkpoint("a.ckpt"), "player_1", lambda _: next(answers))
    assert ending in ("You win.", "The agent wins.", "A draw.")


@pytest.mark.parametrize(("reward", "total"), [([1, 2], 3), (2, 4)])
def test_tuples_become_agents(reward, total):
    class Pair(Env):
        observation_space = spaces.Tuple([NUMBER, NUMBER])
        action_space = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(2)])

        def reset(self, *, seed=None, options=None):
            return (number(0), number(1)), {}

        def step(self, action):
            assert self.action_space.contains(action)
            return self.reset()[0], reward, True, False, {}

    _, fitted = fit(PPO(**SMALL), Pair, 32, wrappers=["TupleAgents"], **ROLLOUT)
    assert fitted.callback_metrics["train/agent/return"] == total


def test_an_opponent_function_survives_in_a_checkpoint():
    _, fitted = fit(PPO(**SMALL), Nim, 32, opponent=perfect_nim, **ROLLOUT)
    fitted.save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt")["lightning_rl"]["data"]["init_args"]["opponent"]["class"].endswith(
        ".perfect_nim"
    )
