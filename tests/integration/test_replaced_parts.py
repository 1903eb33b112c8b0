"""Actors, sources, buffers and gradient backends of the user's own. The classes are those of the guide."""

import pathlib
import re
import sys

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

import lightning_rl as rl
from lightning_rl import BC, DQN, IQL, PPO, SAC, TD3, RLDataModule, RLError, RLModule
from lightning_rl.cli.main import main
from tests.conftest import ROOT
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    check_resume,
    data_for,
    fit,
    float16,
    python,
    rows,
    trained,
    trainer,
    weights,
)

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/replacing-parts.md").read_text("utf-8"), re.DOTALL)
CLASSES = re.sub(r"(?m)^(agent|L\.|print).*\n", "", "\n".join(BLOCKS))
exec(CLASSES, vars(guide := sys.modules.setdefault("guide", type(sys)("guide"))))


class Headed(rl.Actor):
    """What the agents build by themselves."""

    def __init__(self, head=rl.stochastic_head):
        super().__init__()
        self.make_head = head

    def build(self, networks):
        self.head = self.make_head(networks.spec.action)
        self.network = networks.acting(self.head.size)

    def forward(self, step):
        return self.head(self.network(step), step.get("action_mask", None))


@pytest.mark.parametrize(
    ("cls", "head", "env", "options"),
    [
        (PPO, rl.stochastic_head, "CartPole-v1", {"orthogonal_init": False, "memory": "GRU"}),
        (SAC, rl.TanhGaussianHead, "Pendulum-v1", {}),
        (SAC, rl.CategoricalHead, "CartPole-v1", {}),
        (BC, rl.stochastic_head, "Pendulum-v1", {}),
        (IQL, rl.stochastic_head, "CartPole-v1", {}),
    ],
)
def test_an_actor_like_the_agents_own_learns_the_same(cls, head, env, options):
    own, given = cls(**SMALL, **options), cls(actor=Headed(head), **SMALL, **options)
    for agent in (own, given):
        fit(agent, env, 96, **ROLLOUT if cls.on_policy else REPLAY | {"offline": False})
    assert isinstance(given.actor, Headed)
    assert_same(own, given)


def test_an_actor_resumes_loads_and_starts_another_agent():
    whole, _ = check_resume(lambda: PPO(actor=guide.BetaActor(), **SMALL), "Pendulum-v1", 128, 2, **ROLLOUT)
    whole.save_checkpoint("a.ckpt")
    action = whole.lightning_module.act([1.0, 0.0, 0.5])
    assert RLModule.load_from_checkpoint("a.ckpt").act([1.0, 0.0, 0.5]) == action
    clone = BC(init_from="a.ckpt").build_networks(RLDataModule("Pendulum-v1", total_frames=1))
    assert isinstance(clone.actor, guide.BetaActor) and clone.act([1.0, 0.0, 0.5]) == action


def test_cloning_minimises_an_actors_own_loss():
    class Constant(rl.Actor):
        def build(self, networks):
            self.value = nn.Parameter(torch.zeros(1))

        def forward(self, step):
            action = self.value.expand(len(step["observation"]), 1)
            return type("Point", (), {"sample": lambda _: action, "mode": lambda _: action})()

        def loss(self, batch):
            return (self(batch).mode() - batch["action"] - 1).square().sum(-1)

    log = {"observation": np.arange(20.0), "action": np.tile([0.0, 1.0], 10), "reward": np.zeros(20)}
    log["terminated"] = np.ones(20, bool)
    agent, space = BC(actor=Constant(), lr={"start": 0.1}), spaces.Box(-2, 2, ())
    options = {"dataset": log, "action_space": spaces.Box(-2, 2, (1,)), "held_out": 0, "test_episodes": 0}
    fit(agent, None, 300, **options, observation_space=space)
    assert agent.actor.value.item() == pytest.approx(1.5, abs=0.03)


class Normal(Headed):
    def forward(self, step):
        return torch.distributions.Normal(self.network(step), 1)


class Branching(Headed):
    def forward(self, step):
        return super().forward(step if step["observation"].sum() < 1e9 else None)


guide.Branching, Branching.__module__ = Branching, "guide"


class Unsummed(Headed):
    def forward(self, step):
        distribution = super().forward(step)
        distribution.log_prob = lambda action: action
        return distribution


class Detached(Headed):
    def forward(self, step):
        distribution = super().forward(step)
        distribution.sample_with_log_prob = lambda: (
            a := distribution.sample().detach(),
            distribution.log_prob(a),
        )
        return distribution


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TD3(actor=Headed()), "actor does not apply to TD3"),
        (lambda: PPO(actor=nn.Linear(3, 1)), "must be a lightning_rl.Actor, got a Linear.*set network"),
        (lambda: PPO(actor=Normal()), r"Normal, which lacks the method mode\(\) that PPO needs"),
        (lambda: SAC(actor=guide.BetaActor()), r"lacks the method sample_with_log_prob\(\)"),
        (lambda: SAC(actor=Detached()), "an action without a gradient from sample_with_log_prob"),
        (lambda: PPO(actor=Unsummed()), r"gave log_prob the shape \[3, 1\] for 3 rows, not \[3\]"),
        (lambda: PPO(actor=Headed(), log_std=-1), "log_std does not apply to PPO, which is given an actor"),
        (lambda: PPO(actor=PPO(actor=Headed()).policy_arguments["actor"]), "belongs to an agent already"),
    ],
)
def test_an_actor_that_cannot_work_is_refused(make, message):
    with pytest.raises(RLError, match=message):
        make().build_networks(RLDataModule("Pendulum-v1", total_frames=100))


def test_an_actor_must_keep_to_the_mask():
    class Unmasked(Headed):
        def forward(self, step):
            return self.head(self.network(step))

    data = RLDataModule("Taxi-v4", action_mask="action_mask", total_frames=100)
    assert PPO(actor=Headed()).build_networks(data).spec.action_mask
    with pytest.raises(RLError, match="Unmasked chose an illegal action"):
        PPO(actor=Unmasked()).build_networks(data)


def test_an_actor_exports_and_takes_no_weights_for_other_bounds():
    fit(PPO(actor=guide.BetaActor(), **SMALL), "Pendulum-v1", 32, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    assert [path.name for path in rl.export("a.ckpt", "a.pt2")] == ["a.pt2"]
    wider = [{"class": "RescaleAction", "min_action": np.float32(-10), "max_action": np.float32(10)}]
    with pytest.raises(RLError, match=r"its action is Box\(-2.*the actor is yours"):
        PPO(init_from="a.ckpt").build_networks(RLDataModule("Pendulum-v1", wrappers=wider, total_frames=1))


def test_an_export_names_a_branch_that_it_cannot_follow():
    fit(PPO(actor=Branching(), **SMALL), "Pendulum-v1", 32, **ROLLOUT)[1].save_checkpoint("a.ckpt")
    with pytest.raises(RLError, match="branches on a tensor's value"):
        rl.export("a.ckpt", "a.pt2")


def test_a_reset_reaches_all_of_an_actor_or_is_refused():
    class Early(Headed):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(1, 1)

    plain, given = (
        PPO(actor=a, extensions=[rl.PeriodicReset(2)], orthogonal_init=False) for a in (None, Headed())
    )
    assert_same(trained(plain), trained(given))
    with pytest.raises(RLError, match="Early has layers that its build does not make"):
        trained(PPO(actor=Early(), extensions=[rl.PeriodicReset(2)]))


def from_source(agent, source, frames=96, **options):
    sizes = (ROLLOUT if agent.on_policy else REPLAY) | {"num_envs": 2, "test_episodes": 0}
    return fit(agent, None, frames, source=source, **sizes | options)[0]


def test_a_sources_rows_pass_the_postproc_once_and_count_as_frames():
    def halved(chunk):
        return chunk.set(("next", "reward"), chunk["next", "reward"] / 2)

    stored = rows(data := from_source(SAC(**SMALL), guide.Rooms(), postproc=[halved]))
    assert len(stored) == data.frames == 96
    assert torch.allclose(stored["next", "reward"], -stored["next", "observation"].abs() / 2)
    assert torch.equal(stored["observation"][1:48], stored["next", "observation"][:47])
    assert not stored["next", "done"].any()


def test_an_agent_learns_the_known_control_from_a_source():
    agent = SAC(hidden=[32], gamma=0.0, lr=3e-3, temperature=0.02, learn_temperature=False)
    from_source(agent, guide.Rooms(), 1600, batch_size=128, updates_per_frame=0.5, learning_starts=400)
    assert [agent.act([x]).item() for x in (-0.6, 0.6)] == pytest.approx([0.54, -0.54], abs=0.12)


def test_ppo_stores_a_sources_actions_as_it_drew_them():
    actions = from_source(PPO(log_std=1.0, **SMALL), guide.Rooms(), 32).buffer.sample(500)["action"]
    assert actions.abs().max() > 1.5  # The source got them clipped.


@pytest.mark.parametrize(("cls", "sizes", "stop"), [(PPO, ROLLOUT, 2), (SAC, REPLAY, 15)])
def test_a_source_resumes_exactly(cls, sizes, stop):
    options = {"source": guide.Rooms, "num_envs": 2, "test_episodes": 0}
    check_resume(lambda: cls(**SMALL), None, 128, stop, **sizes, **options)


def test_a_source_without_a_state_starts_again_and_says_so():
    class Forgetful(guide.Rooms):
        def state_dict(self):
            return {}

    options = REPLAY | {"source": Forgetful, "test_episodes": 0}
    fit(SAC(**SMALL), None, 48, **options)[1].save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="1 of 1 envs could not be restored"):
        data, _ = fit(SAC(**SMALL), None, 64, "a.ckpt", **options)
    assert rows(data)["next", "truncated"].nonzero()[:, 0].tolist() == [47]


class Changed(guide.Rooms):
    def __init__(self, change):
        self.change = change

    def next(self, request):
        return self.change(super().next(request))


@pytest.mark.parametrize(
    ("agent", "change", "options", "message"),
    [
        (SAC, lambda rows: None, {}, "must return a dictionary.*lower total_frames"),
        (SAC, lambda rows: rows | {"next": {}}, {}, "gave no next.observation and no next.reward"),
        (SAC, lambda rows: rows | {"action": rows["action"][0]}, {}, r"action the shape \[2, 1\], not"),
        (SAC, lambda rows: rows | {"action": rows["action"] * np.nan}, {}, "The source gave a NaN"),
        (SAC, lambda rows: rows | {"discount": rows["action"]}, {}, "gave discount, which is none of"),
        (SAC, lambda rows: rows, {"workers": 1}, "workers applies to the envs that we step"),
        (SAC, lambda rows: rows, {"info_keys": ["cost"]}, "gave no next.info.cost"),
        (PPO, lambda rows: rows | {"action": rows["action"] / 2}, {}, "must give the actions of request.act"),
        (lambda: PPO(memory="GRU"), lambda rows: rows, {}, "keeps a state for each env"),
    ],
)
def test_a_source_that_cannot_work_is_refused(agent, change, options, message):
    with pytest.raises(RLError, match=message):
        from_source(agent(), Changed(change), **options)


def test_an_env_beside_a_source_evaluates_and_must_fit():
    with pytest.raises(RLError, match="source does not fit the env: its observation"):
        fit(SAC(**SMALL), "Pendulum-v1", 48, source=guide.Rooms(), **REPLAY)

    class Resting(rl.Source):
        def next(self, request):
            zeros = np.zeros((1, request.steps, 3))
            outcome = {"observation": zeros, "reward": zeros[..., 0], "terminated": zeros[..., 0]}
            return {"observation": zeros, "action": zeros[..., :1], "next": outcome}

    data, fitted = fit(SAC(**SMALL), "Pendulum-v1", 48, source=Resting(), val_episodes=1, **REPLAY)
    assert fitted.callback_metrics["val/length"] == 200 and not rows(data)["observation"].any()


def test_the_losses_get_what_a_buffer_draws():
    class Latest(guide.Reservoir):
        errors = 0

        def draw(self, rows, rng):
            drawn = self.rows[torch.full((rows,), len(self) - 1)]
            return drawn.set("weight", torch.zeros(rows, 1))

        def prioritize(self, td_error):
            self.errors += len(td_error)

    untrained = DQN(**SMALL).build_networks(RLDataModule("CartPole-v1", total_frames=1, seed=0))
    data, _ = fit(agent := DQN(**SMALL), "CartPole-v1", 60, buffer=Latest(100), **REPLAY)
    assert (len(data.buffer), data.buffer.errors) == (60, 10 * 16)
    assert torch.equal(weights(agent), weights(untrained))


def test_a_buffer_resumes_exactly_and_is_not_mistaken_for_another():
    options = REPLAY | {"num_envs": 2, "buffer": {"class": guide.Reservoir, "size": 30}}
    check_resume(lambda: DQN(n_step=3, **SMALL), "CartPole-v1", 128, 15, **options)
    with pytest.raises(
        RLError, match="replay is that of a custom Reservoir, and this run has a ReplayBuffer"
    ):
        fit(DQN(n_step=3, **SMALL), "CartPole-v1", 128, "stopped.ckpt", **options | {"buffer": None})
    with pytest.warns(UserWarning, match="1 ranks x 2 envs"):
        data, _ = fit(DQN(n_step=3, **SMALL), "CartPole-v1", 64, "stopped.ckpt", **options | {"num_envs": 1})
    assert data.buffer.seen == 62  # The last two rows wait for their sums.


def test_a_second_fit_learns_from_no_row_of_the_first():
    data = data_for("CartPole-v1", 60, buffer=guide.Reservoir, **REPLAY)
    for agent in (agents := [DQN(**SMALL), DQN(**SMALL)]):
        trainer().fit(agent, data)
    assert_same(*agents)
    with pytest.raises(RLError, match="this Reservoir holds rows already"):
        fit(DQN(**SMALL), "CartPole-v1", 60, buffer=data.buffer, **REPLAY)


def test_a_buffer_may_have_the_name_of_ours_or_serve_rollouts():
    class ReplayBuffer(guide.Reservoir):
        pass

    class Latest(rl.Buffer):
        rows = ()
        draw = guide.Reservoir.draw

        def check(self, needs):
            pass

        def __len__(self):
            return len(self.rows)

        def add(self, rows):
            self.rows = rows

    check_resume(lambda: DQN(**SMALL), "CartPole-v1", 80, 15, buffer=ReplayBuffer, **REPLAY)
    check_resume(lambda: PPO(**SMALL), "CartPole-v1", 128, 2, buffer=Latest, **ROLLOUT)


class Unsaved(rl.Buffer):
    pass


class Short(guide.Reservoir):
    def draw(self, rows, rng):
        return self.rows[:3]


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (PPO, {"buffer": guide.Reservoir}, "PPO learns from each rollout once"),
        (lambda: DQN(memory="GRU"), {"buffer": guide.Reservoir}, "DQN learns from sequences"),
        (DQN, {"buffer": guide.Reservoir, "buffer_size": 9}, "buffer_size applies to our replay buffer"),
        (DQN, {"buffer": Unsaved}, "cannot hold Unsaved without its state_dict"),
        (DQN, {"buffer": Short}, r"Short.draw must give 32 rows.*gave \[3\]"),
        (DQN, {"buffer": list}, "buffer must be a lightning_rl.Buffer, got a list"),
    ],
)
def test_a_buffer_that_cannot_work_is_refused(agent, options, message):
    with pytest.raises(RLError, match=message):
        fit(agent(), "CartPole-v1", 128, **options)


class Scripted(rl.GradientBackend):
    """Each stage leaves its own mark: gradients of 1, times 3, clipped from 6 to 2, and subtracted."""

    def backward(self, loss, parameters):
        return [torch.ones_like(parameter) for parameter in parameters]

    def reduce(self, gradients):
        return [3 * gradient for gradient in gradients]

    def norm(self, gradients):
        return 2 * gradients[0].max()

    def step(self, optimizer):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter -= parameter.grad


class Watching(L.Callback):
    def __init__(self):
        self.calls = []

    def on_before_backward(self, *_):
        self.calls.append("backward")

    def on_after_backward(self, *_):
        self.calls.append("after")

    def on_before_optimizer_step(self, *_):
        self.calls.append("step")


@pytest.mark.parametrize("callbacks", [[], [Watching()]], ids=["plain", "hooked"])
def test_each_stage_of_a_backend_takes_effect(callbacks):
    untrained = DQN(**SMALL).build_networks(RLDataModule("CartPole-v1", total_frames=1, seed=0))
    agent = trained(DQN(gradient_backend=Scripted(), max_grad_norm=2, **SMALL), *callbacks, frames=44)
    assert torch.allclose(weights(agent.actor), weights(untrained.actor) - 2, atol=1e-5)  # Two updates.


def test_the_strategys_backend_calls_it_and_each_hook_once():
    class Counting(SingleDeviceStrategy):
        calls = []

        def backward(self, *args, **kwargs):
            self.calls.append("backward")
            return super().backward(*args, **kwargs)

        def reduce(self, tensor, *args, **kwargs):
            if tensor.numel() > 1:  # Lightning reduces flags too.
                self.calls.append("reduce")
            return tensor

        def optimizer_step(self, *args, **kwargs):
            self.calls.append("step")
            return super().optimizer_step(*args, **kwargs)

    agent, watching = SAC(gradient_backend="StrategyBackend", **SMALL), Watching()
    options = {"strategy": Counting(), "callbacks": [watching], "enable_checkpointing": False}
    fit(agent, "Pendulum-v1", 60, with_trainer=options, **REPLAY)
    assert Counting.calls == ["backward", "reduce", "step"] * 20
    assert watching.calls == ["backward", "after", "step"] * 20
    assert torch.allclose(weights(agent), weights(trained(SAC(**SMALL), frames=60)), atol=1e-6)


def test_a_backend_that_cannot_work_is_refused():
    class Lazy(rl.GradientBackend):
        def reduce(self, gradients):
            super().reduce(gradients)

    class Rounding(rl.GradientBackend):
        def reduce(self, gradients):
            return [gradient.bfloat16() for gradient in gradients]

    class Plain(rl.GradientBackend):
        def norm(self, gradients):
            return 1.0

    class Stepping(DQN):
        def optimizer_step(self, *_):
            pass

    with pytest.raises(RLError, match=r"Lazy\.reduce must return a list with a gradient for each"):
        trained(DQN(gradient_backend=Lazy))
    with pytest.raises(RLError, match="shape and dtype"):
        trained(DQN(gradient_backend=Rounding))
    with pytest.raises(RLError, match="norm must return a scalar tensor"):
        trained(DQN(gradient_backend=Plain))
    with pytest.raises(RLError, match="Scripted has its own step, and Stepping overrides optimizer_step"):
        trained(Stepping(gradient_backend=Scripted))
    with pytest.raises(RLError, match="cannot scale losses for 16-mixed"):
        trained(DQN(gradient_backend="StrategyBackend"), **float16(8))


def test_the_command_takes_all_four_and_resumes_them(monkeypatch, capsys):
    parts = ["--model=BC", "--model.actor=guide.BetaActor", "--model.gradient_backend=guide.HalfTraffic"]
    parts += ["--data.source=guide.Rooms", "--data.buffer={class: guide.Reservoir, size: 50}"]
    common = ["--data.seed=0", "--data.batch_size=8", "--data.learning_starts=20", "--model.hidden=[8]"]

    def run(*words):
        main(["fit", "--import=guide", "--trainer.accelerator=cpu", *words])
        best = pathlib.Path(capsys.readouterr().out.split("Checkpoint: ")[1].strip())
        return best.with_name("last.ckpt")

    with pytest.raises(SystemExit):
        run("--data.source=guide.Rooms", "--data.total_frames=80")
    assert "Name one with --model" in capsys.readouterr().err
    whole, half = (run(*parts, *common, f"--data.total_frames={frames}") for frames in (80, 40))
    resumed = run(f"--ckpt_path={half}", "--data.total_frames=80")
    assert_same(*map(RLModule.load_from_checkpoint, (whole, resumed)))


@pytest.mark.slow
def test_backends_compile_with_the_stages_that_they_leave():
    agents = [trained(SAC(gradient_backend=guide.HalfTraffic, compile=c, **SMALL), frames=48) for c in (0, 1)]
    assert torch.allclose(*map(weights, agents), atol=1e-5)


TWO_RANKS = """
import torch, guide
from lightning_rl import SAC
from tests.helpers import REPLAY, SMALL, assert_same, fit, weights

def run(backend, path=None, **limit):
    agent = SAC(gradient_backend=backend, **SMALL)
    options = REPLAY | {"source": guide.Rooms, "buffer": guide.Reservoir, "test_episodes": 0}
    data, trainer = fit(agent, None, 128, path, {"devices": 2, "strategy": "ddp"} | limit, **options)
    both = trainer.strategy.all_gather(weights(agent))
    seen = trainer.strategy.all_gather(data.buffer.rows["next", "observation"][:8])
    assert torch.equal(*both) and not torch.equal(*seen)
    return agent, trainer

plain = run("GradientBackend")[0]
assert torch.allclose(weights(run("StrategyBackend")[0]), weights(plain), atol=1e-6)
halved = run(guide.HalfTraffic)[0]
assert 0 < (weights(halved) - weights(plain)).abs().max() < 1e-3
run(guide.HalfTraffic, max_steps=9)[1].save_checkpoint("a.ckpt")
assert_same(run(guide.HalfTraffic, "a.ckpt")[0], halved)
"""


@pytest.mark.slow
def test_the_parts_on_two_ranks():
    pathlib.Path("guide.py").write_text(CLASSES)
    pathlib.Path("job.py").write_text(TWO_RANKS)
    python("job.py")
    with pytest.raises(RLError, match="a Reservoir for each of 2 ranks, and this run has 1"):
        options = REPLAY | {"source": guide.Rooms, "buffer": guide.Reservoir, "test_episodes": 0}
        fit(SAC(**SMALL), None, 128, "a.ckpt", **options)
