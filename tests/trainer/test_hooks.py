"""The backward and optimizer hooks, and overrides that do not call `super()`."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities import grad_norm

from lightning_rl import DQN, PPO, SAC, RLDataModule, RLError
from lightning_rl.trainer.gradient_hooks import LightningHooks
from tests.helpers import REPLAY, SMALL, assert_same, data_for, float16, trained, trainer, weights

either_mode = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])


def subclass(cls, options=None, **hooks):
    return type("Own", (cls,), hooks)(**SMALL | (options or {}))


def filled(agent):
    return {
        name.removeprefix("policy.").partition(".")[0]
        for name, p in agent.named_parameters()
        if p.grad is not None
    }


@either_mode
def test_they_fire_in_order_with_only_the_objectives_gradients(compile):
    seen = []

    def note(name):
        return lambda _, agent, *__: seen.append((name, filled(agent)))

    order = ["on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"]
    agent = trained(
        SAC(compile=compile, **SMALL), LambdaCallback(**{name: note(name) for name in order}), frames=44
    )
    parts = [{"critic"}, {"actor", "log_temperature"}]
    assert seen == [(name, set() if name == order[0] else part) for part in parts for name in order] * 2
    assert torch.allclose(
        weights(agent), weights(trained(SAC(**SMALL), frames=44)), atol=1e-5 * compile, rtol=0
    )


def test_a_run_without_overrides_calls_none(monkeypatch):
    monkeypatch.setattr(LightningHooks, "_call", None)
    assert trained(PPO(**SMALL), LambdaCallback(on_train_batch_end=lambda *_: None)).frames == 128


def double(agent, *_):
    for parameter in agent.actor.parameters():
        parameter.grad *= 2


def step_doubled(agent, epoch, batch_idx, optimizer, optimizer_closure):
    assert optimizer_closure().ndim == 0
    double(agent)
    optimizer.step()


DOUBLING = {
    "backward": lambda self, loss: (2 * loss).backward(),
    "on_after_backward": double,
    "on_before_optimizer_step": double,
    "configure_gradient_clipping": double,
    "optimizer_step": step_doubled,
}
PLAIN = {"optimizer": "SGD", "max_grad_norm": None}


@either_mode
@pytest.mark.parametrize("hook", DOUBLING)
def test_doubled_gradients_are_a_doubled_rate(hook, compile):
    agent = trained(subclass(DQN, PLAIN | {"lr": 0.01, "compile": compile}, **{hook: DOUBLING[hook]}))
    assert torch.allclose(weights(agent), weights(trained(DQN(lr=0.02, **PLAIN, **SMALL))), atol=1e-5)
    assert not torch.allclose(weights(agent), weights(trained(DQN(lr=0.01, **PLAIN, **SMALL))), atol=1e-3)


def test_under_float16_gradients_are_unscaled_before_the_step_and_edits_count():
    norms = []

    def note(agent, *_):
        norms.append(grad_norm(agent.actor, 2)["grad_2.0_norm_total"].item())

    def note_and_double(agent, _):
        note(agent)
        double(agent)

    agent = subclass(
        DQN, PLAIN | {"lr": 0.01}, on_after_backward=note, on_before_optimizer_step=note_and_double
    )
    trained(agent, frames=44, **float16(256.0))
    assert norms[0] == pytest.approx(256 * norms[1])
    assert torch.equal(
        weights(agent), weights(trained(DQN(lr=0.02, **PLAIN, **SMALL), frames=44, **float16(256.0)))
    )


def test_a_hook_cannot_hide_an_overflow():
    def clean(agent, _):
        for parameter in agent.actor.parameters():
            parameter.grad.nan_to_num_(0, 1, -1)

    agent = trained(subclass(DQN, on_before_optimizer_step=clean), frames=44, **float16(2.0**60))
    assert torch.equal(weights(agent), weights(DQN(**SMALL).build_networks(data_for("CartPole-v1", 1))))


def test_a_gradient_set_to_none_is_no_step_and_hooks_can_log():
    def hook(agent, optimizer):
        agent.log_dict(grad_norm(agent.actor, 2))
        agent.critic.zero_grad()

    agent = subclass(PPO, {"optimizer": {"class": "AdamW", "weight_decay": 9}}, on_before_optimizer_step=hook)
    before = weights(agent.build_networks(data_for("CartPole-v1", 1)).critic)
    assert torch.equal(weights(trained(agent).critic), before)
    assert agent.trainer.callback_metrics["grad_2.0_norm_total"] > 0


def test_lightnings_own_clipping_and_torchs_hooks_count():
    def clip(agent, optimizer, *_):
        agent.clip_gradients(optimizer, 0.01, "norm")

    clipped = trained(subclass(DQN, PLAIN | {"lr": 1}, configure_gradient_clipping=clip))
    limited = trained(DQN(optimizer="SGD", lr=1, max_grad_norm=0.01, **SMALL))
    assert torch.allclose(weights(clipped), weights(limited), atol=1e-5)
    calls = []

    def register(trainer, agent, _, index):
        if index == 1:
            trainer.optimizers[0].register_step_post_hook(lambda *_: calls.append("step"))
        if index == 3:
            agent.critic.body[0].bias.register_post_accumulate_grad_hook(lambda _: calls.append("grad"))

    trained(PPO(**SMALL), LambdaCallback(on_train_batch_start=register))
    assert calls == ["step"] * 8 + ["grad", "step"] * 4


@pytest.mark.parametrize(
    ("hook", "override"),
    [
        ("optimizer_zero_grad", lambda *_: None),
        ("optimizer_step", lambda *args: [args[-1](), args[-1]()]),
        ("training_step", lambda *_: None),
    ],
)
def test_an_override_that_cannot_work_is_named(hook, override):
    with pytest.raises(RLError, match=hook):
        trained(subclass(PPO, **{hook: override}))


ESSENTIAL = [
    *("configure_callbacks", "setup", "configure_model", "on_fit_start", "on_train_start"),
    *("on_train_batch_end", "on_train_epoch_end", "on_train_end", "on_save_checkpoint", "on_load_checkpoint"),
]


@pytest.mark.parametrize("in_mixin", [False, True])
def test_overrides_need_no_super(in_mixin):
    called = set()

    def silent(*names):
        return {name: lambda *_, name=name, **__: called.add(name) for name in names}

    hooks = silent(*ESSENTIAL)
    cls = type("Own", (type("Mixin", (), hooks), DQN), {}) if in_mixin else type("Own", (DQN,), hooks)
    data_class = type("Data", (RLDataModule,), silent("setup", "teardown"))

    def run(ckpt_path=None, **limit):
        data = data_class("CartPole-v1", total_frames=128, seed=0, val_episodes=0, **REPLAY)
        (fitted := trainer(**limit)).fit(agent := cls(**SMALL), data, ckpt_path=ckpt_path)
        fitted.save_checkpoint("a.ckpt")
        assert fitted.log_every_n_steps == 50
        return agent

    run(max_steps=20)
    assert_same(run("a.ckpt"), trained(DQN(**SMALL)))
    assert called == {*ESSENTIAL, "teardown"}
    with pytest.raises(RLError, match="max_grad_norm"):
        run(gradient_clip_val=1)


def test_an_override_that_calls_super_runs_it_once_and_in_its_place():
    class Own(DQN):
        def setup(self, stage):
            super().setup(stage)
            self.width = 5

        def build(self, networks):
            self.extra = torch.nn.Linear(1, self.width).requires_grad_(False)
            return super().build(networks)

        def on_train_start(self):
            super().on_train_start()
            self.opened = self.trainer.datamodule.buffer

        def configure_callbacks(self):
            return [L.Callback()]

    agent = trained(Own(**SMALL))
    assert (agent.extra.out_features, len(agent.opened)) == (5, 128)
    assert L.Callback in map(type, agent.trainer.callbacks)
