"""PPO on the rollouts of older weights."""

import itertools

import pytest
import torch
from hypothesis import given, strategies as st

from lightning_rl import PPO, gae, vtrace
from tests import toys
from tests.helpers import ROLLOUT, SMALL, check_resume, fit

NUMBER = st.floats(-2, 2)
STEP = st.tuples(
    NUMBER, NUMBER, NUMBER, st.sampled_from(["on", "on", "terminated", "truncated"]), st.floats(0, 3)
)


@given(st.lists(STEP, min_size=1, max_size=9))
def test_vtrace_is_the_papers_sum(steps):
    gamma, trace = 0.9, 0.7
    deltas = [r + gamma * after * (end != "terminated") - v for r, v, after, end, _ in steps]

    def target(s):
        total, factor = steps[s][1], 1.0
        for t in range(s, len(steps)):
            rho = min(steps[t][4], 1)
            total, factor = (
                total + factor * rho * deltas[t],
                factor * gamma * trace * rho * (steps[t][3] == "on"),
            )
        return total

    def column(values):
        return torch.tensor(values, dtype=torch.float64)[None, :, None]

    reward, value, after, ends, ratio = zip(*steps, strict=True)
    flags = (
        column([end == "terminated" for end in ends]).bool(),
        column([end != "on" for end in ends]).bool(),
    )
    given = (column(reward), column(value), column(after), *flags)
    advantages, targets = vtrace(*given, column(ratio), gamma, trace)
    assert targets.flatten().tolist() == pytest.approx([target(s) for s in range(len(steps))])
    later = [*(target(s) - value[s] for s in range(1, len(steps))), 0]
    wanted = [
        delta + gamma * trace * (end == "on") * more
        for delta, end, more in zip(deltas, ends, later, strict=True)
    ]
    assert advantages.flatten().tolist() == pytest.approx(wanted)
    assert torch.allclose(vtrace(*given, column(ratio) + 1, gamma, trace)[0], gae(*given, gamma, trace))


class Watched(PPO):
    def annotate(self, chunk):
        chunk = super().annotate(chunk)
        signs = {"observation": torch.tensor([[-1.0], [1.0]])}
        self.history.append((self.actor(signs).log_probs, chunk.clone()))
        return chunk


@pytest.mark.slow
def test_the_lag_is_bounded_the_behaviour_is_recorded_and_a_resume_is_exact():
    def watched():
        agent = Watched(lr=1e-2, **SMALL)
        agent.history = []
        return agent

    trainer, _ = check_resume(watched, toys.Match, 384, stop=5, num_envs=2, asynchronous=True, **ROLLOUT)
    agent, data = trainer.lightning_module, trainer.datamodule
    for cycle, (_, chunk) in enumerate(agent.history):
        then = agent.history[max(cycle - 2, 0)][0]
        wanted = then[(chunk["observation"][..., 0] > 0).long(), chunk["action"]]
        assert torch.allclose(chunk["behaviour_log_prob"], wanted, atol=1e-6)
    assert not any(torch.allclose(a[0], b[0], atol=1e-4) for a, b in itertools.pairwise(agent.history))
    assert trainer.test(agent, data, verbose=False)[0]["test/return"] == 1


def test_the_policy_loss_weighs_each_row_by_its_truncated_ratio():
    data, _ = fit(agent := PPO(lr=0, normalize_advantages=False, **SMALL), toys.Match, 64)
    batch = agent.prepare(data.buffer.sample(2))
    batch["advantage"] = torch.tensor([[4.0], [6.0]])
    batch["behaviour_log_prob"] = batch["action_log_prob"] - torch.tensor([0.5, 3.0]).log()
    assert agent.loss(batch)[1]["policy_loss"].item() == pytest.approx(-(0.5 * 4 + 1 * 6) / 2)
