import copy

import pytest
import torch

from lightning_rl import GRPO, RLError, group_advantages, token_kl, token_surrogate
from tests import toys
from tests.agents.grpo_by_hand import VARIANTS, Adapted, Reply, Speaker, Talk, check_updates
from tests.helpers import SMALL, assert_same, check_resume, data_for, first_difference, fit, score, trainer


@pytest.mark.parametrize("microbatch_size", [None, 4])
@pytest.mark.parametrize("variant", VARIANTS)
def test_updates_are_those_worked_out_by_hand(variant, microbatch_size):
    check_updates(variant, microbatch_size=microbatch_size)


def test_an_actor_that_is_its_own_reference_is_not_copied():
    assert check_updates("grpo", Adapted, passes=1).reference is None


def test_equal_returns_give_no_advantage_at_all():
    returns = torch.tensor([[0.1] * 7, [1, 0, 0, 0, 0, 0, 6]])
    assert not group_advantages(returns)[0].any()
    assert group_advantages(returns, normalize=False)[1].tolist() == [0, -1, -1, -1, -1, -1, 5]


def test_the_kl_term_has_the_value_and_the_gradient_of_the_divergence():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    p, q, b = logits.log_softmax(0), torch.tensor([0.5, 0.2, 0.3]).log(), torch.tensor([0.1, 0.6, 0.3]).log()
    estimate = b.exp() @ token_kl(p[:, None], q[:, None], b[:, None], torch.ones(3, 1, dtype=torch.bool))
    exact = p.exp() @ (p - q)
    torch.testing.assert_close(estimate, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, logits, retain_graph=True) for x in (estimate, exact))
    )


def test_the_maths_never_broadcasts():
    ones, mask = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bool)
    with pytest.raises(RLError, match="group_advantages takes"):
        group_advantages(ones[:, :1])
    with pytest.raises(RLError, match="token_surrogate takes"):
        token_surrogate(ones, ones[:, :1], mask, 0.2, 0.2)
    with pytest.raises(RLError, match="token_kl takes"):
        token_kl(ones, ones[0], ones, mask)


@pytest.mark.parametrize(
    ("model", "data", "has_mask", "passes"),
    [
        ({}, {}, False, 1),
        ({}, {"microbatch_size": 2}, True, 1),
        ({"kl_coef": 0.1}, {}, False, 2),
        ({}, {"batch_size": 4}, False, 2),
    ],
)
def test_rows_pass_the_actor_no_more_often_than_needed(model, data, has_mask, passes, monkeypatch):
    evaluate, rows = Reply.token_log_probs, []
    monkeypatch.setattr(Reply, "token_log_probs", lambda own, a: rows.append(len(a)) or evaluate(own, a))
    if has_mask:
        monkeypatch.setattr(Reply, "token_mask", lambda own, a: evaluate(own, a)[1], raising=False)

    class Counting(GRPO):
        def annotate(self, chunk):
            rows.clear()
            self.real = int(chunk["valid"].sum())
            return super().annotate(chunk)

    fit(agent := Counting(actor=Speaker(), **model), Talk, 1000, None, {"max_steps": 2}, **data)
    assert 0 <= sum(rows) - passes * agent.real < data.get("batch_size", 1)  # What is over is padding.


@pytest.mark.parametrize(
    ("env", "model", "data"),
    [
        (toys.Match, {}, {}),
        (toys.Match, {}, {"env_kwargs": {"continuous": True}}),
        (toys.Cue, {"memory": "GRU", "sequence_length": 4, "drop_equal_groups": True}, {}),
    ],
)
def test_it_finds_the_best_action(env, model, data):
    assert score(GRPO(lr=1e-2, **model, **SMALL), env, 2400, **data) > 0.8


@pytest.mark.slow
def test_it_balances_the_pole_with_its_defaults():
    assert score(GRPO(), "CartPole-v1", 150_000) > 400


def test_the_kl_term_holds_the_policy_where_theory_says():
    """With unbiased advantages, the best policy is the first one times exp(reward / kl_coef)."""
    agent = GRPO(
        kl_coef=1, normalize_advantages=False, leave_one_out=True, lr={"start": 0.02, "end": 0}, hidden=[]
    )
    sign, data = torch.ones(1, 1), data_for(toys.Match, 64 * 120, num_envs=64)
    first = agent.build_networks(data).predict(sign)["probabilities"][0]
    (fitted := trainer()).fit(agent, data)
    best = (first.log() + torch.tensor([0, 1])).softmax(0)
    torch.testing.assert_close(agent.predict(sign)["probabilities"][0], best, rtol=0, atol=0.03)
    assert {"grpo/entropy", "grpo/kl", "grpo/reference_kl"} <= fitted.callback_metrics.keys()


def test_the_reference_outlives_a_resume():
    _, resumed = check_resume(lambda: GRPO(kl_coef=0.5, lr=0.01, **SMALL), "CartPole-v1", 1500, 2, passes=2)
    start = GRPO(**SMALL).build_networks(data_for("CartPole-v1", 1500))
    assert_same(resumed.lightning_module.reference.network, start.actor)


def test_the_reference_is_the_policy_that_the_run_starts_with():
    first = GRPO(actor=Adapted(), lr=0.1)
    fit(first, Talk, 100)[1].save_checkpoint("first.ckpt")
    fit(warm := GRPO(init_from="first.ckpt", kl_coef=0.1), Talk, 100)[1].save_checkpoint("warm.ckpt")
    assert first_difference(warm.actor, first.actor)
    assert_same(GRPO.load_from_checkpoint("warm.ckpt").reference.network, first.actor)
    start = copy.deepcopy(warm.actor)
    fit(warm, Talk, 100)
    assert_same(warm.reference.network, start)


def test_groups_without_signal_are_counted_and_cost_no_update():
    with pytest.warns(UserWarning, match="before any update"):
        _, fitted = fit(GRPO(drop_equal_groups=True, kl_coef=0.1, **SMALL), toys.Counter, 96)
    assert fitted.callback_metrics["train/groups_without_signal"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"ratio": "sequence"},
        {"average": "dapo"},
        {"clip_high": -1},
        {"normalize_rewards": True},
        {"critic_keys": ["a"]},
        {"copy_reference": True},
        {"kl_coef": 0.1, "memory": "GRU"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_apply_is_refused(options):
    with pytest.raises(RLError, match=f"^{next(iter(options))}"):
        fit(GRPO(**options), toys.Counter, 96)
