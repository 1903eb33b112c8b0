"""`microbatch_size` gives the gradient of the whole minibatch, or is refused."""

import lightning as L
import pytest
import torch
from torch import nn

from lightning_rl import (
    DQN,
    PPO,
    SAC,
    ConfigError,
    GradientBackend,
    standardize,
    weighted_mean,
    whole_minibatch,
)
from tests.helpers import SMALL, check_resume, fit, mlp, mostly_slow, tiny, trained, weights


class Gradients(L.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, agent, optimizer):
        held = [p.grad.flatten() for group in optimizer.param_groups for p in group["params"]]
        self.seen.append(torch.cat(held))


def run(name, agent_options, frames=96, **options):
    agent, env, sizes = tiny(name, **agent_options)
    watch = Gradients()
    with_trainer = {"precision": "64-true", "callbacks": [watch], "enable_checkpointing": False}
    # Later actions would follow from the generators, of which microbatches use more.
    data, _ = fit(agent, env, frames, None, with_trainer, **sizes | options)
    return watch.seen, agent, data


ONE_ROLLOUT = {"frames_per_cycle": 96, "batch_size": 32, "num_envs": 2}
ONE_ROUND = {"frames_per_cycle": 96, "learning_starts": 80}
CASES = {
    "PPO": ("PPO", {"max_grad_norm": 0.05, "normalize_observations": True}, ONE_ROLLOUT, 5),
    "PPO with padded sequences": ("PPO", {"memory": "GRU", "sequence_length": 5}, {"batch_size": 35}, 10),
    "PQN": ("PQN", {}, ONE_ROLLOUT, 1),
    "DQN with priorities": ("DQN", {"max_grad_norm": 0.05}, ONE_ROUND | {"priority_alpha": 0.8}, 3),
    "TD3BC": ("TD3BC", {"target_noise": 0.0}, ONE_ROUND, 6),
    "IQL": ("IQL", {}, ONE_ROUND, 15),
    "BC": ("BC", {}, ONE_ROUND, 4),
}


@pytest.mark.parametrize("case", CASES)
def test_pieces_give_the_gradients_metrics_and_weights_of_one_pass(case):
    name, agent_options, options, size = CASES[case]
    options = (ONE_ROLLOUT if name == "PPO" else {}) | options
    whole, one, _ = run(name, agent_options, **options)
    pieces, other, _ = run(name, agent_options, microbatch_size=size, **options)
    assert len(whole) == len(pieces) >= 5
    assert min(gradient.norm() for gradient in whole) > 1e-3
    torch.testing.assert_close(pieces, whole, rtol=0, atol=1e-9)
    torch.testing.assert_close(weights(other), weights(one), rtol=0, atol=1e-9)
    losses = [{k: v for k, v in a.trainer.callback_metrics.items() if "time/" not in k} for a in (one, other)]
    assert any(key.endswith("/loss") for key in losses[0])
    torch.testing.assert_close(*losses)


def test_no_network_sees_more_rows_and_each_update_is_reduced_once():
    class Counting(GradientBackend):
        def reduce(self, gradients):
            reductions.append(1)
            return gradients

    class Watched(nn.Linear):
        def forward(self, x):
            rows.append(len(x))
            return super().forward(x)

    reductions, rows = [], []
    trained(PPO(network=Watched, gradient_backend=Counting), frames=32, microbatch_size=3)
    assert (max(rows), len(reductions)) == (3, 4)


def test_a_statistic_of_random_values_is_of_those_that_the_loss_then_draws():
    class Noisy(DQN):
        def loss(self, batch):
            noise = standardize(torch.randn(len(batch)), None)
            if torch.is_grad_enabled():
                drawn.append(noise)
            return super().loss(batch)

    drawn = []
    trained(Noisy(**SMALL), frames=44, microbatch_size=4)
    last = torch.cat(drawn[-4:])
    assert (last.mean().item(), last.std().item()) == pytest.approx((0, 1), abs=1e-5)
    assert len(last.unique()) == 16


def own_loss(change):
    class Own(DQN):
        def loss(self, batch):
            return change(self.td_values(batch)[0].flatten()), {}

    return Own(**SMALL)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: SAC(tau=None, network=mlp(batch_renorm=True)), "critic.body.layers.0.0 keeps statistics"),
        (lambda: DQN(network=lambda i, o: nn.Sequential(nn.BatchNorm1d(i), nn.Linear(i, o))), "batch norm"),
        (lambda: own_loss(lambda q: q.square().sum()), "'critic' is no mean over independent rows"),
        (lambda: own_loss(lambda q: (q * (q - q.mean()).detach()).mean() * 1e3), "is no mean"),
        (lambda: own_loss(lambda q: weighted_mean(q / whole_minibatch(q).std(), None)), "without a gradient"),
    ],
)
def test_what_cannot_be_divided_is_refused(make, words):
    with pytest.raises(ConfigError, match=f"^microbatch_size: .*{words}"):
        trained(make(), microbatch_size=4)


@pytest.mark.parametrize("choices", [2, 3, 4])
def test_a_loss_with_few_random_choices_is_not_taken_for_one_that_cannot_be_divided(choices):
    agent = own_loss(lambda q: (q - 5 * torch.randint(choices, ())).square().mean())
    assert trained(agent, frames=48, microbatch_size=4).frames == 48


def test_a_world_models_running_return_scale_is_refused():
    agent, env, sizes = tiny("DreamerV3")
    with pytest.raises(ConfigError, match=r"^microbatch_size: \w*scale keeps statistics"):
        fit(agent, env, 96, microbatch_size=8, **sizes)


def test_a_piece_holds_whole_sequences():
    with pytest.raises(ConfigError, match="microbatch_size=6 must be a multiple of sequence_length=4"):
        trained(PPO(memory="GRU", sequence_length=4), microbatch_size=6)


@pytest.mark.parametrize("name", mostly_slow(["SAC", "PPO", "DroQ"], ["SAC"]))
def test_a_resume_is_exact(name):
    _, env, sizes = tiny(name)
    check_resume(lambda: tiny(name)[0], env, 96, 2 if name == "PPO" else 15, microbatch_size=5, **sizes)
