"""Roles with optimizers and clipping limits of their own, and the core without this folder."""

import shutil

import pytest
import torch

import lightning_rl
from lightning_rl import DQN, PPO, QMIX, RLError
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    check_resume,
    data_for,
    fit,
    python,
    trainer,
    weights,
)
from tests.integration.test_replaced_parts import Headed
from tests.multiagent.games import Signal

ONE_UPDATE = {"frames_per_cycle": 32, "batch_size": 32, "passes": 1}


def moves(**options):
    """How far one update moves each role's weights."""

    def by_role(agent):
        members = agent.role_team.members.values()
        return [torch.cat([weights(member.actor), weights(member.critic)]) for member in members]

    before = by_role(PPO(**SMALL).build_networks(data_for(Signal, 32)))
    fit(agent := PPO(**SMALL, **options), Signal, 32, **ONE_UPDATE)
    return [(new - old).norm().item() for new, old in zip(by_role(agent), before, strict=True)]


def test_roles_share_one_limit_unless_they_have_their_own():
    plain = {"optimizer": "SGD", "lr": 1.0, "max_grad_norm": 0.01}
    assert torch.tensor(moves(**plain)).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert moves(**plain, by_role={"listener": {}}) == pytest.approx([0.01, 0.01], rel=1e-3)
    own = {"speaker": {"max_grad_norm": 0.002, "lr": 2.0}, "listener": {"max_grad_norm": None}}
    unclipped = moves(**plain | {"max_grad_norm": None})[1]
    assert moves(**plain, by_role=own) == pytest.approx([0.004, unclipped], rel=1e-3)


def test_a_role_has_its_own_optimizer_and_schedule_and_resumes():
    own = {"listener": {"optimizer": {"class": "SGD", "momentum": 0.9}, "lr": {"start": 0.1}}}
    whole, _ = check_resume(lambda: PPO(by_role=own, **SMALL), Signal, 128, 2, **ROLLOUT)
    listeners, rest = whole.optimizers
    assert (type(listeners), type(rest)) == (torch.optim.SGD, torch.optim.Adam)
    assert (listeners.param_groups[0]["lr"], rest.param_groups[0]["lr"]) == (pytest.approx(0.025), 3e-4)
    assert {*listeners.param_groups[0]["params"]} == {*whole.lightning_module.teammates[0].parameters()}
    with pytest.raises(RLError, match="by_role: the checkpoint has optimizers for listener"):
        fit(PPO(by_role={"speaker": {}}, **SMALL), Signal, 128, "stopped.ckpt", **ROLLOUT)


def test_a_mixer_trains_beside_roles_with_their_own_rates():
    def agent():
        return DQN(extensions=[QMIX(4, 4)], by_role={"speaker": {"lr": 0}, "listener": {}}, **SMALL)

    before, after = agent().build_networks(data_for(Signal, 60)), agent()
    fit(after, Signal, 60, **REPLAY)
    parts = [(a.actor, a.teammates[0].actor, a.extensions[0].mixer) for a in (before, after)]
    assert [torch.equal(*map(weights, pair)) for pair in zip(*parts, strict=True)] == [True, False, False]


def test_a_test_may_give_such_a_role_to_a_fixed_player():
    options = {"by_role": {"listener": {"lr": 1e-3}}, **SMALL}
    fit(PPO(**options), Signal, 32, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    data = data_for(Signal, 32, players={"listener": "random"})
    assert "test/speaker/return" in trainer().test(PPO(**options), data, "a.ckpt", verbose=False)[0]


def test_each_role_gets_its_own_copy_of_a_given_actor():
    own, given = (PPO(actor=actor, orthogonal_init=False, **SMALL) for actor in (None, Headed()))
    for agent in (own, given):
        fit(agent, Signal, 64, **ROLLOUT)
    assert_same(own, given)
    assert isinstance(given.teammates[0].actor, Headed)


@pytest.mark.parametrize(
    ("env", "by_role", "message"),
    [
        (Signal, {"listner": {}}, "listner is none of speaker, listener. Did you mean listener"),
        (Signal, {"speaker": {"gamma": 0.5}}, "by_role.speaker: gamma is none of optimizer, lr"),
        (Signal, {"speaker": 1e-3}, "by_role must give options to roles"),
        ("CartPole-v1", {"speaker": {}}, "by_role applies to an env with several agents"),
    ],
)
def test_options_that_fit_no_role_are_refused(env, by_role, message):
    with pytest.raises(RLError, match=message):
        fit(PPO(by_role=by_role), env, 32, **ROLLOUT)


def test_a_single_agent_trains_and_loads_without_this_folder():
    shutil.copytree(lightning_rl.__path__[0], "lightning_rl", ignore=shutil.ignore_patterns("multiagent"))
    code = """
import os, lightning_rl
from tests.helpers import SMALL, trained
assert lightning_rl.__path__ == [os.path.abspath("lightning_rl")]
trained(lightning_rl.PPO(**SMALL), save="a.ckpt")
print(lightning_rl.RLModule.load_from_checkpoint("a.ckpt").frames)
"""
    assert python("-c", code).stdout.split() == ["128"]
