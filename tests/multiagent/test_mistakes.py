"""Envs that break PettingZoo's API, and options that do not fit."""

import numpy as np
import pytest
from gymnasium import spaces

from lightning_rl import DQN, PPO, QMIX, VDN, RLError, collect_dataset
from tests.helpers import REPLAY, ROLLOUT, SMALL, data_for, fit
from tests.multiagent.games import Crowd, Nim, Opposed, Shifts, Signal, ThreeMoves, number

OBSERVATIONS, REWARDS, TERMINATIONS, TRUNCATIONS = range(4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda env, step: step[REWARDS].pop("worker_1"), "rewards without the agent worker_1.*frame 3"),
        (lambda env, step: step[OBSERVATIONS].pop("worker_2"), "observations without the agent worker_2"),
        (
            lambda env, step: step[TERMINATIONS].update(worker_1=True),
            "worker_1 finished, but is still in env.agents",
        ),
        (lambda env, step: env.agents.remove("worker_2"), "worker_2 is neither terminated nor truncated"),
        (lambda env, step: env.agents.append("worker_0"), "no observation for the agent worker_0"),
        (
            lambda env, step: (env.agents.append("guest"), step[0].update(guest=0)),
            "guest, which is not in possible",
        ),
        (
            lambda env, step: step[REWARDS].update(worker_0=1),
            "reward to the agent worker_0, which is not in the",
        ),
        (
            lambda env, step: step[REWARDS].update(worker_1=np.nan),
            "NaN or infinite reward, for the agent worker_1",
        ),
        (lambda env, step: step[REWARDS].update(worker_1=[1, 2]), "one number, for the agent worker_1"),
        (lambda env, step: step[OBSERVATIONS].update(worker_2=np.zeros(2)), r"shape \(2,\).*agent worker_2"),
        (
            lambda env, step: step[OBSERVATIONS].update(worker_2=number(np.inf)),
            "infinite observation.*worker_2",
        ),
        (lambda env, step: step.pop(), "from step.*each a dictionary by agent"),
    ],
)
def test_a_parallel_env_that_breaks_the_api(spoil, message):
    class Spoilt(Shifts):
        def step(self, actions):
            step = list(super().step(actions))
            if self.time == 3:
                spoil(self, step)
            return step

    with pytest.raises(RLError, match=message):
        fit(PPO(**SMALL), Spoilt, 32, **ROLLOUT)


class Forgetful(ThreeMoves):
    def _accumulate_rewards(self):
        pass


class Undying(ThreeMoves):
    def _was_dead_step(self, action):
        self._clear_rewards()


class Stuck(Nim):
    def observe(self, agent):
        return self.look(self.stones * (self.time != 1))


class Unlike(Shifts):
    def action_space(self, agent):
        return spaces.Discrete(2 + (agent == "worker_2"))


class Nameless(Shifts):
    possible_agents = []


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Forgetful, {}, r"agent player_1 0 from last\(\), and 2 in env.rewards.*_accumulate_rewards"),
        (Undying, {}, "left the finished agent player_1 in env.agents"),
        (Stuck, {}, "no legal action, for the agent player_1"),
        (Unlike, {}, r"worker_2 and worker_0 share the role worker.*Discrete\(3\).*agent_roles"),
        (Nameless, {}, "possible_agents"),
        (Crowd, {"players": {"pilots": "random"}}, "players: pilots is none of.*Did you mean pilot"),
        (Crowd, {"players": {"pilot": "missing.ckpt"}}, "players.pilot: .*missing.ckpt"),
        (Crowd, {"players": {"pilot": "rnd"}}, "players.pilot must be random, a .ckpt file or a function"),
        (Crowd, {"players": {"pilot": lambda seen, mask: 0}}, "players.pilot must take the observation"),
        (
            Crowd,
            {"players": {"scout_0": lambda seen: 0}},
            "players.scout_0 chose 0 for scout_0, which is no legal",
        ),
        (Crowd, {"players": {"pilot": "random", "scout": "random"}}, "none is left to learn"),
        (Crowd, {"agent_roles": {"all": ["scout_0", "scout0"]}}, "agent_roles: scout0 is none of"),
        (Crowd, {"agent_roles": {"a": ["scout_0"], "b": ["scout_0"]}}, "scout_0 is in both a and b"),
        (Crowd, {"agent_roles": {"a": "scout_0"}}, "agent_roles must list"),
        (Crowd, {"action_repeat": 2}, "action_repeat does not apply"),
        (Crowd, {"action_mask": "legal"}, "no action_mask, for the agent scout_0"),
        (Nim, {"self_play": {"pol": 3}}, "self_play: pol is none of.*pool"),
        (
            Nim,
            {"players": {"player_0": "random"}, "opponent": "random"},
            "opponent needs two agents that learn",
        ),
        ("CartPole-v1", {"self_play": True}, "self_play applies to a PettingZoo env"),
        ("CartPole-v1", {"wrappers": ["TupleAgents"]}, "TupleAgents needs two Tuple spaces"),
        ("classic/tictactoe-v3", {"vectorize": "native"}, "vectorize does not apply"),
        ("pettingzoo.utils", {}, "is a module. Name a class or function"),
        ("classic/tic_tac_toe-v3", {}, "Did you mean classic/tictactoe-v3"),
    ],
)
def test_an_env_or_option_is_refused_by_name(env, options, message):
    with pytest.raises(RLError, match=message):
        fit(PPO(**SMALL), env, 32, **ROLLOUT | options)


@pytest.mark.parametrize(
    ("make", "env", "options", "message"),
    [
        (
            lambda: PPO(central_critic=True),
            "CartPole-v1",
            {},
            "central_critic applies to an env with several",
        ),
        (lambda: DQN(central_critic=True), Signal, {}, "DQN has no critic.*QMIX"),
        (lambda: PPO(central_critic=True, actor_keys=["global_state"]), Signal, {}, "only critics can see"),
        (lambda: PPO(extensions=[VDN()]), Signal, {}, "VDN needs DQN"),
        (lambda: DQN(extensions=[QMIX()]), Nim, {}, "QMIX needs a parallel env"),
        (lambda: DQN(extensions=[QMIX(), VDN()]), Signal, {}, "so does another extension"),
        (DQN, Opposed, {}, "Discrete.*In the role right"),
        (
            lambda: DQN(encoders={"imago": "NatureCNN"}),
            Crowd,
            {},
            "encoders: the observation has no key 'imago'",
        ),
        (DQN, Crowd, {"compact_images": True}, "compact_images does not apply"),
        (DQN, Crowd, {"hindsight": 0.5}, "hindsight"),
        (DQN, Crowd, {"dataset": "log.csv"}, "dataset does not apply"),
    ],
)
def test_an_agent_that_does_not_fit(make, env, options, message):
    with pytest.raises(RLError, match=message):
        fit(make(), env, 200, **options)


def test_using_a_team_wrongly():
    _, fitted = fit(agent := DQN(**SMALL), Signal, 48, **REPLAY)
    fitted.save_checkpoint("a.ckpt")
    single = DQN(**SMALL).build_networks(data_for("CartPole-v1", 200))
    for call, message in [
        (lambda: agent.act(0), "a dictionary of observations by agent"),
        (lambda: agent.act({"speaker": 0}), "player must be one of speaker_0, listener_0, got 'speaker'"),
        (lambda: agent.predict(np.zeros(2)), "player must be one of"),
        (
            lambda: single.act(np.zeros(4), player="a"),
            "player: this agent was trained in an env with a single",
        ),
        (lambda: fit(agent, Crowd, 48, **REPLAY), r"its agents are parallel \(speaker: speaker_0"),
        (lambda: fit(single, Signal, 48, **REPLAY), "its agents are a single one against parallel"),
        (
            lambda: fit(DQN(), Crowd, 48, players={"pilot": "a.ckpt"}, **REPLAY),
            "players.pilot cannot play pilot_0",
        ),
        (lambda: collect_dataset("a.ckpt", "mine/a-v0", episodes=1, env=Signal), "a single agent"),
    ]:
        with pytest.raises(RLError, match=message):
            call()
