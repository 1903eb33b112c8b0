import contextlib
import copy
import dataclasses

import pytest
import torch
from gymnasium import spaces
from torch import nn

from lightning_rl import DQN, GradientBackend, RLError
from lightning_rl.compiler.graph import Graph
from lightning_rl.core.fields import DONE, MASK, flatten, to_tensordict
from lightning_rl.envs.layout import Layout
from lightning_rl.update import adam
from lightning_rl.update.adam import AdamStep
from lightning_rl.update.step import UpdateContext
from tests import toys
from tests.helpers import (
    AGENTS,
    MODEL_BASED,
    REPLAY,
    SMALL,
    assert_same,
    built,
    engine_for,
    fit,
    mostly_slow,
    tiny,
    weights,
)

CORE = ["PPO", "SAC", "TD3", "DQN"]


@pytest.mark.parametrize("form", ["eager", "traceable"])
@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_equals_torchs_and_can_skip(form, cls):
    ours = nn.Parameter(torch.randn(3, 4))
    theirs = copy.deepcopy(ours)
    options = {"lr": 0.1, "betas": (0.8, 0.99), "eps": 1e-3, "weight_decay": 0.2}
    optimizer, reference = cls([ours], **options), cls([theirs], **options)
    step = getattr(AdamStep(optimizer, optimizer.param_groups[0], [ours]), form)
    with torch.no_grad():
        for skip in (None, torch.tensor(False), None):
            gradient = torch.randn(4, 3).T
            theirs.grad = gradient.contiguous()
            reference.step()
            step([gradient], skip)
            step([gradient * torch.inf], torch.tensor(True))
    assert torch.allclose(ours, theirs, atol=1e-6)


def test_moments_never_stay_subnormal_and_the_weights_do_not_notice(monkeypatch):
    class Fading(DQN):
        """Its gradients vanish after the first updates."""

        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss * (self.frames < 8), metrics

    def run():
        agent = Fading(**SMALL, optimizer={"class": "Adam", "betas": [0.6, 0.6]})
        sizes = {"learning_starts": 4, "frames_per_cycle": 4, "updates_per_frame": 8}
        (optimizer,) = fit(agent, "CartPole-v1", 40, **sizes)[1].optimizers
        moments = [state[key] for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        return agent, max(float(moment.abs().max()) for moment in moments)

    agent, largest = run()
    monkeypatch.setattr(AdamStep, "zero_tiny_moments", lambda _: None)
    plain, stuck = run()
    assert largest == 0 < stuck < torch.finfo().tiny
    assert_same(agent, plain)


@pytest.mark.parametrize("name", mostly_slow(CORE, quick=["DQN"]))
def test_compiled_equals_eager_as_schedules_move_and_resumes(name, monkeypatch):
    graphs, compile_graph = [], Graph._compile
    monkeypatch.setattr(Graph, "_compile", lambda *args: graphs.append(1) or compile_graph(*args))

    def run(compile, ckpt_path=None, **limit):
        options = {"clip": {"start": 0.2}, "target_kl": 1.0} if name == "PPO" else {}
        lr = {"start": 3e-3, "end": 0}
        agent, env, sizes = tiny(name, compile=compile, lr=lr, normalize_observations=True, **options)
        _, trainer = fit(agent, env, 128, ckpt_path, limit, **sizes)
        trainer.save_checkpoint(f"{compile}.ckpt")
        return agent

    eager, compiled = run(False), run(True)
    assert torch.allclose(weights(eager), weights(compiled), atol=2e-4)
    # One for acting, and one for each pattern of objectives that are due.
    assert len(graphs) == 1 + len({objective.every for objective in compiled.objectives()})
    half = 2 if eager.on_policy else 20
    run(True, max_steps=half)
    assert torch.allclose(weights(run(False, "True.ckpt")), weights(eager), atol=2e-4)
    assert_same(run(True, "True.ckpt"), compiled)
    run(False, max_steps=half)
    assert torch.allclose(weights(run(True, "False.ckpt")), weights(eager), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in AGENTS if name not in CORE])
def test_every_other_agent_compiles_to_the_eager_result(name):
    def run(compile):
        # With a rate this small, Adam cannot blow up rounding errors in gradients that are near 0.
        agent, env, sizes = tiny(name, compile=compile, lr=1e-5)
        metrics = fit(agent, env, 64, frames_per_log=64, **sizes)[1].callback_metrics
        return {key: value.item() for key, value in metrics.items() if key.endswith(("loss", "grad_norm"))}

    eager = run(False)
    assert eager
    assert run(True) == pytest.approx(eager, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["NatureCNN", "ImpalaCNN"])
def test_cnns_on_stacked_frames_compile_to_the_eager_result(encoder):
    def run(lr, compile):
        agent = DQN(optimizer="SGD", lr=lr, encoders={"image": encoder}, compile=compile, **SMALL)
        fit(agent, lambda: toys.Picture((4, 36, 36)), 48, **REPLAY)
        return weights(agent.actor)

    eager = run(0.1, False)
    assert torch.allclose(run(0.1, True), eager, atol=1e-5)
    assert not torch.allclose(run(0.0, False), eager, atol=1e-3)


@pytest.mark.slow
def test_compiled_with_another_optimizer_under_autocast():
    def run(compile):
        agent = DQN(optimizer="SGD", lr=0.01, compile=compile, **SMALL)
        fit(agent, "CartPole-v1", 48, None, {"precision": "bf16-mixed"}, **REPLAY)
        return weights(agent)

    assert torch.allclose(run(True), run(False), atol=1e-3)


def test_tracing_leaves_state_alone():
    count, seen = torch.tensor(0), torch.tensor(-1)

    def tick(fields):
        seen.copy_(count)
        count.add_(1)
        return {DONE: fields[DONE] * count}

    graph = Graph(tick)
    assert [graph({DONE: torch.ones(())})[DONE].item() for _ in range(3)] == [1, 2, 3]
    assert (count.item(), seen.item()) == (3, 2)


def test_compile_explains_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RLError, match=r"needs a C\+\+ compiler.*compile=False"):
        fit(DQN(compile=True), "CartPole-v1", 200)


def test_compile_explains_a_branch_on_a_value():
    with pytest.raises(RLError, match="branches on a tensor's value"):
        Graph(lambda x: {DONE: x[DONE] + 1 if x[DONE].sum() > 0 else x[DONE]})({DONE: torch.ones(2)})


MEMORIES = [(name, None) for name in AGENTS] + [(name, "LSTM") for name in AGENTS if name not in MODEL_BASED]


@pytest.mark.parametrize(("name", "memory"), mostly_slow(MEMORIES, [c for c in MEMORIES if c[0] in CORE]))
def test_acting_and_updating_stay_on_the_device_and_never_read_a_value(name, memory, monkeypatch):
    """The meta device has no data, so a stray CPU tensor or a host synchronisation raises."""
    continuous = AGENTS[name][1]
    options = {"normalize_observations": True, "normalize_rewards": True, "max_grad_norm": 1.0}
    agent = tiny(name, memory=memory, **options)[0]
    image = spaces.Box(0, 255, (6, 6, 3), "uint8")
    observation = spaces.Dict(x=spaces.Box(0, 1), k=spaces.MultiDiscrete([2, 3]), image=image)
    action = spaces.Box(2, 10, (2,)) if continuous else spaces.Discrete(3, start=1)
    built(agent, observation, action, None if continuous or name in MODEL_BASED else "legal").to("meta")
    batch = Layout(agent.spec).row(32, torch.device("meta"))
    if size := agent.policy.state_size:
        batch[("state",)] = torch.zeros(32, size, device="meta")
    inputs = {key: value for key, value in batch.items() if key[0] in ("observation", "state", *MASK)}
    for behaviour in ("random", "explore", "exploit"):
        assert all(value.is_meta for value in agent.policy(inputs, behaviour).values())
    if agent.on_policy:
        with torch.no_grad():
            batch = flatten(agent.annotate(to_tensordict(batch).reshape(2, 16)).flatten())
    if agent.needs().sequences:
        steps = sum(dataclasses.astuple(agent.needs().sequences)[:3])
        batch = {key: value[:steps][None] for key, value in batch.items()}
        batch[("restart",)], batch[("weight",)] = batch[DONE], batch[DONE].float()
    setting = UpdateContext(agent.prepare, contextlib.nullcontext, 1.0, GradientBackend(), None)
    monkeypatch.setattr(adam, "UNFUSED_DEVICES", {"meta"})  # The fused kernel has no meta form.
    engine = engine_for(agent, setting)
    for _ in range(max(step.objective.every for step in engine.steps)):
        engine.update(batch)
    assert all(recent and recent[0].is_meta for recent in engine._recent.values())
