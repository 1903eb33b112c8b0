"""Games whose best play or values are known."""

import numpy as np
import pytest
import torch

from lightning_rl import DQN, PPO, QMIX, SAC, VDN, Extension, RLModule, default_callbacks
from lightning_rl.core.fields import to_tensordict
from tests.helpers import fit, mostly_slow, score
from tests.internals import pool_of
from tests.multiagent.games import (
    Apart,
    Hidden,
    Nim,
    Opposed,
    Recall,
    Shifts,
    Signal,
    Trust,
    TwoSteps,
    number,
    perfect_nim,
)

ROLLOUT = {"num_envs": 8, "frames_per_cycle": 128, "batch_size": 64, "passes": 4}
REPLAY = {"num_envs": 8, "frames_per_cycle": 16, "batch_size": 64, "updates_per_frame": 0.25}
SLOWLY = {"start": 1, "end": 0.05, "fraction": 0.5}
AGENTS = {
    "PPO": lambda **options: (PPO(lr=3e-3, hidden=[32], entropy_coef=0.02, **options), ROLLOUT),
    "DQN": lambda **options: (DQN(lr=3e-3, hidden=[32], target_every=20, epsilon=SLOWLY, **options), REPLAY),
    "SAC": lambda **options: (SAC(lr=5e-3, hidden=[32], tau=0.05, temperature=0.05, **options), REPLAY),
}


@pytest.mark.parametrize("name", mostly_slow(AGENTS, ["PPO"]))
def test_roles_with_unlike_spaces_agree_on_a_word(name):
    agent, sizes = AGENTS[name]()
    assert score(agent, Signal, 4000, **sizes) == 1


@pytest.mark.parametrize("is_told", [True, False])
def test_twins_can_differ_only_if_they_are_told_their_index(is_told):
    agent, sizes = AGENTS["PPO"](agent_index=is_told)
    assert score(agent, Apart, 1500, **sizes) == is_told


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_each_role_follows_its_own_reward(name):
    agent, sizes = AGENTS[name](central_critic=True)
    fit(agent, Opposed, 4000, **sizes)
    actions = agent.act({"left": number(0), "right": number(0)})
    assert (actions["left"], actions["right"]) == (
        pytest.approx(-0.5, abs=0.15),
        pytest.approx(0.5, abs=0.15),
    )


@pytest.mark.parametrize("is_central", [True, False])
def test_a_central_critic_knows_what_only_the_other_agent_sees(is_central):
    agent, sizes = AGENTS["PPO"](central_critic=is_central)
    _, fitted = fit(agent, Hidden, 1280, frames_per_log=128, **sizes)
    assert fitted.callback_metrics["ppo/blind/value_loss"] == pytest.approx(1 - is_central, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_each_agent_has_a_memory_of_its_own(name):
    agent, sizes = AGENTS[name](memory={"class": "GRU", "features": 8}, sequence_length=4, burn_in=0)
    assert score(agent, Recall, 4000, **sizes) == 1
    state = {}
    for seen in ((1, -1), (0, 0), (0, 0)):
        actions = agent.act({"agent_0": number(seen[0]), "agent_1": number(seen[1])}, state=state)
    assert actions == {"agent_0": 1, "agent_1": 0}


@pytest.mark.parametrize(("mixer", "best"), [(VDN, 7), (QMIX, 8)])
def test_the_two_step_game_gives_the_papers_results(mixer, best):
    agent = DQN(
        lr=5e-3,
        hidden=[32],
        target_every=20,
        epsilon=1.0,
        agent_index=True,
        critic_head="Scalar",
        extensions=[mixer()],
    )
    assert score(agent, TwoSteps, 2400, **REPLAY) == 2 * best


def test_vdn_sums_the_values_of_those_present_and_of_those_who_join():
    agent = DQN(hidden=[], gamma=0.5, critic_head="Scalar", extensions=[VDN()], lr=0)
    data, _ = fit(agent, Shifts, 4, frames_per_cycle=4, learning_starts=0, batch_size=4)
    with torch.no_grad():  # Every value is the observation.
        for network in (agent.actor.network, agent.target.network):
            weight, bias = network.parameters()
            weight.fill_(1), bias.zero_()
    batch = to_tensordict(data.buffer.storage.read(np.arange(4)))
    _, metrics = agent.extensions[0].loss(batch)
    values = [0 + 10, 1 + 11, 12 + 22, 13 + 23]
    targets = [(1 + 11) / 3 + 12 / 2, (2 + 12) / 3 + 34 / 2, (13 + 23) / 3 + 36 / 2, (14 + 24) / 3 + 38 / 2]
    assert metrics["value"].flatten().tolist() == values
    assert metrics["td_error"].tolist() == pytest.approx(np.abs(np.subtract(values, targets)))


class Pull(Extension):
    """Adds a term that pulls a weight of its own from 0 towards 1."""

    def build(self, networks):
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def objectives(self, objectives):
        first, *rest = objectives
        return [first.plus(self.term, [self.weight]), *rest]

    def term(self, batch):
        return (self.weight - 1).square(), {self.name: self.weight.detach()}


class TeamPull(Pull):
    for_team = True


def test_a_mixer_keeps_the_terms_that_other_extensions_add_wherever_they_are_listed():
    parts = [TeamPull(), Pull(), QMIX(4, 4), Pull(), TeamPull()]
    agent = DQN(hidden=[4], optimizer="SGD", lr=0.125, max_grad_norm=None, anchor=100, extensions=parts)
    data, _ = fit(agent, Signal, 4, frames_per_cycle=4, learning_starts=0, batch_size=4)
    pulls = [part for part in agent.modules() if isinstance(part, Pull)]
    assert [part.weight.item() for part in pulls] == [0.25] * 6  # One step, with each term counted once.
    _, metrics = agent.all_objectives()[0].loss(to_tensordict(data.buffer.storage.read(np.arange(4))))
    assert {"team_pull", "team_pull_2", "speaker/pull", "listener/anchor_distance", "td_error"} <= {*metrics}


@pytest.mark.parametrize(
    ("name", "names"),
    mostly_slow(
        [(name, ("player_0", "player_1")) for name in AGENTS] + [("PPO", "xo"), ("DQN", "xo")],
        [("PPO", ("player_0", "player_1"))],
    ),
)
def test_self_play_finds_perfect_nim(name, names):
    agent, sizes = AGENTS[name]()
    data, fitted = fit(agent, lambda: Nim(names), 6000, opponent=perfect_nim, **sizes)
    assert [agent.act(Nim.look(stones), player=names[0]) for stones in (1, 2, 4, 5, 7, 8)] == [0, 1] * 3
    (tested,) = fitted.test(agent, data, verbose=False)
    # Whoever begins wins.
    assert (tested[f"test/{names[0]}/return"], tested[f"test/{names[1]}/return"], tested["test/return"]) == (
        1,
        -1,
        0,
    )


def test_values_against_a_fixed_player_hold_the_final_loss():
    agent = DQN(lr={"start": 1e-2, "end": 0}, hidden=[32], target_every=20, epsilon=1.0, gamma=0.5)
    fit(agent, Nim, 2400, players={"player_1": perfect_nim}, **REPLAY)
    seen = {"stones": np.array([2, 4]), "action_mask": np.ones((2, 2), bool)}
    # From 4, taking one leaves 3, and the win comes a move later. Taking two loses at once.
    assert agent.predict(seen)["q"].flatten().tolist() == pytest.approx([-1, 1, 0.5, -1], abs=0.05)


@pytest.mark.parametrize("self_play", [None, True])
def test_a_cooperative_game_is_judged_as_it_will_be_played(self_play):
    agent, sizes = AGENTS["PPO"]()
    options = sizes | {"val_episodes": 20, "frames_per_epoch": 256, "self_play": self_play}
    data, fitted = fit(agent, Trust, 3072, None, {"callbacks": default_callbacks("run")[:2]}, **options)
    assert (pool_of(data) is not None) == bool(self_play)
    assert fitted.checkpoint_callback.best_model_score == 2 * 1
    best = RLModule.load_from_checkpoint("run/best.ckpt")
    assert [best.act(number(turn), player=f"player_{turn}") for turn in (0, 1)] == [1, 1]
