"""Compiled code gives the eager result, or says which line it cannot follow."""

import random

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_rl import DQN, RLError
from lightning_rl.compiler.graph import Graph
from tests.helpers import SMALL, digest, trained, weights

X = ("x",)
HISTORY = []


class Tracker:
    latest = None


def assign(self, loss):
    self.ema = 0.9 * self.ema + 0.1 * loss.detach()


def count(self, loss):
    self.calls += 1


def keep(self, loss):
    self.last = loss.detach()


def keep_in_helper(self, loss):
    self.tracker.latest = loss.detach()


def rebind(self, loss):
    self.ema.data = loss.detach()


def append_to_global(self, loss):
    HISTORY.append(loss.detach())


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (assign, r"test_tracing.py, line \d+ assigns to ema"),
        (count, r"test_tracing.py, line \d+ assigns to calls"),
        (keep, "assigns to last"),
        (keep_in_helper, "assigns to latest"),
        (rebind, r"test_tracing.py, line \d+ assigns to a tensor's data"),
        (append_to_global, "in append_to_global, changes HISTORY"),
        (lambda self, loss: self.losses.append(loss), r"line \d+ changes losses"),
        (lambda self, loss: self.log("own", loss), r"test_tracing.py, line \d+ calls self.log"),
        (lambda self, loss: self.log_dict({"own": loss}), r"test_tracing.py, line \d+ calls self.log"),
        (lambda self, loss: self.metric.update(loss), "assigns to"),
        (lambda self, loss: random.random(), "draws from random"),
        (lambda self, loss: np.random.rand(), "draws from random or numpy"),
        (lambda self, loss: self.rng.random(), "draws from rng"),
    ],
)
def test_a_loss_that_keeps_python_state_is_refused_and_leaves_none(habit, message):
    class Stateful(DQN):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            self.habit(loss)
            return loss, metrics

    Stateful.habit = habit
    agent = Stateful(compile=True, **SMALL)
    agent.register_buffer("ema", torch.zeros(()))
    agent.calls, agent.losses, agent.tracker, agent.rng = 0, [], Tracker(), np.random.default_rng(0)
    agent.metric = torchmetrics.MeanMetric(nan_strategy="disable")
    with pytest.raises(RLError, match=message):
        trained(agent, frames=44)
    assert (type(agent.ema), agent.ema.item(), agent.calls) == (torch.Tensor, 0, 0)
    assert (agent.losses, HISTORY, agent.tracker.latest, hasattr(agent, "last")) == ([], [], None, False)
    assert "__getattribute__" not in vars(nn.Module).keys() | vars(Tracker).keys()
    assert digest(agent)


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factor, self.unread = nn.Parameter(torch.ones(2), requires_grad=False), 2.0, 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, fields):
        self.scratch = fields[X] * self.weight * self.factor
        self.total += self.scratch
        return {X: nn.Identity()(self.scratch) * (1 if self.training else -1)}


def test_a_graph_follows_what_it_read_and_compiles_only_when_it_must(monkeypatch):
    compiled, compile_graph = [], Graph._compile
    monkeypatch.setattr(Graph, "_compile", lambda *args: compiled.append(1) or compile_graph(*args))
    graph = Graph(part := Part())

    def result():
        Graph.recheck()
        return graph({X: torch.ones(2)})[X][0].item(), len(compiled)

    assert result() == (2, 1)
    part.unread, part.factor, old = 5, float("2"), part.weight.data
    part.weight.data = torch.full((2,), 3.0)
    assert result() == (6, 1)
    assert (part.total[0], old[0], hasattr(part, "scratch")) == (8, 1, False)
    part.eval()
    assert result() == (-6, 2)
    part.train()
    assert result() == (6, 3)
    part.factor = 3.0
    with pytest.raises(RLError, match="reads factor, which keeps changing"):
        result()


@pytest.mark.slow
def test_a_loss_that_reads_the_frame_count_is_refused():
    class Annealed(DQN):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss / (1 + self.trainer.global_step), metrics

    with pytest.raises(RLError, match=r"keeps changing.*Scheduled"):
        trained(Annealed(compile=True, **SMALL))


@pytest.mark.slow
def test_a_buffer_changed_in_place_gives_the_eager_result():
    class Smoothed(DQN):
        def build(self, networks):
            self.register_buffer("ema", torch.ones(()))
            return super().build(networks)

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            self.ema.lerp_(loss.detach(), 0.1)
            return loss / self.ema * self.trainer.world_size, metrics

    eager, compiled = (trained(Smoothed(compile=compile, **SMALL)) for compile in (False, True))
    assert compiled.ema.item() == pytest.approx(eager.ema.item(), rel=1e-4) != 1
    assert torch.allclose(weights(compiled), weights(eager), atol=1e-4)
