"""The optimizer is the user's: its forms, its groups, its state, and what is frozen."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.optim import SGD, Adam

from lightning_rl import DQN, PPO, SAC, MLPEncoder, Objective, RLError
from tests import toys
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    SMALL,
    Midway,
    assert_same,
    data_for,
    first_difference,
    fit,
    tiny,
    trained,
    weights,
)

either_mode = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])


def configured(cls, configure, **options):
    return type("Own", (cls,), {"configure_optimizers": configure})(**SMALL | options)


def first_weights(agent):
    env = "Pendulum-v1" if isinstance(agent, SAC) else "CartPole-v1"
    agent.build_networks(data_for(env, 1))
    return {name: parameter.detach().clone() for name, parameter in agent.named_parameters()}


def moved(agent, first):
    """The largest change in each of the agent's parts."""
    largest = {}
    for name, parameter in agent.named_parameters():
        part = name.removeprefix("policy.").partition(".")[0] + ".encoder" * (".encoder." in name)
        largest[part] = max(largest.get(part, 0), (parameter - first[name]).abs().max().item())
    return largest


def actor_and_temperature(agent):
    return [*agent.actor.parameters(), agent.log_temperature]


@pytest.mark.parametrize(
    "configure",
    [
        lambda s: Adam(s.parameters(), 3e-4),
        lambda s: {"optimizer": Adam([*s.parameters()][::-1], 3e-4)},
        lambda s: [Adam(actor_and_temperature(s), 3e-4), Adam(s.critic.parameters(), 3e-4)],
        lambda s: ([Adam([p], 3e-4) for p in s.parameters() if p.requires_grad], []),
        lambda s: (
            {"optimizer": Adam([{"params": s.critic.parameters()}, {"params": [s.log_temperature]}], 3e-4)},
            {"optimizer": Adam(s.actor.parameters(), 3e-4)},
        ),
    ],
    ids=["one", "reversed", "swapped", "one-each", "across-objectives"],
)
def test_any_form_trains_like_the_stock_optimizers(configure):
    own, stock = configured(SAC, configure, actor_every=2), SAC(actor_every=2, **SMALL)
    assert_same(trained(own), trained(stock))


def test_each_objective_steps_only_its_own_part_of_a_shared_optimizer():
    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    own = configured(SAC, lambda s: SGD(s.parameters(), **options), actor_every=2)
    stock = SAC(optimizer=functools.partial(SGD, **options), actor_every=2, **SMALL)
    assert torch.equal(weights(trained(own)), weights(trained(stock)))


def one_update(agent):
    """Adam's first step moves each weight by its rate."""
    first = first_weights(agent)
    if agent.on_policy:
        fit(agent, "CartPole-v1", 32, frames_per_cycle=32, batch_size=32, passes=1)
    else:
        trained(agent, frames=42, frames_per_cycle=2)
    return moved(agent, first)


def test_groups_keep_their_rates():
    def configure(s):
        return Adam([{"params": s.actor.parameters(), "lr": 0.0}, {"params": s.critic.parameters()}], 0.01)

    assert one_update(configured(PPO, configure)) == pytest.approx({"actor": 0, "critic": 0.01}, rel=1e-3)


def test_lr_by_part():
    parts = {"critic": 0.02, "encoder": {"start": 0.003}}
    agent = PPO(lr=0.01, lr_by_part=parts, encoders={"observation": MLPEncoder}, optimizer="Adam", **SMALL)
    expected = {"actor": 0.01, "critic": 0.02, "actor.encoder": 0.003, "critic.encoder": 0.003}
    assert one_update(agent) == pytest.approx(expected, rel=1e-3)
    found = one_update(SAC(lr_by_part={"actor": 0.01, "log_temperature": 0.1}, **SMALL))
    assert [found[part] for part in ("critic", "actor", "log_temperature")] == pytest.approx(
        [3e-4, 0.01, 0.1], rel=1e-3
    )


def test_a_parts_schedule_moves_and_is_logged():
    agent = PPO(lr_by_part={"critic": {"start": 0.04}}, **SMALL)
    _, trainer = fit(agent, "CartPole-v1", 128, **ROLLOUT)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [3e-4, 0.01]
    assert trainer.callback_metrics["schedule/lr_by_part.critic"] == pytest.approx(0.01)


def test_an_objectives_own_rate_optimizer_and_limit():
    class Own(SAC):
        def objectives(self):
            return [
                Objective("critic", self.critic_loss, [self.critic], lr=2, optimizer=SGD, max_grad_norm=0.01),
                Objective("actor", self.actor_loss, [self.actor], optimizer={"class": "Adam", "lr": 0.05}),
            ]

    before = weights(Own(**SMALL).build_networks(data_for("Pendulum-v1", 1)).critic)
    assert one_update(agent := Own(**SMALL))["actor"] == pytest.approx(0.05, rel=1e-3)
    assert (weights(agent.critic) - before).norm().item() == pytest.approx(2 * 0.01, rel=1e-3)


def test_a_rate_given_to_the_optimizer_counts_and_a_second_one_is_refused():
    adam = functools.partial(Adam, lr=0.05)
    assert_same(trained(DQN(optimizer=adam, **SMALL)), trained(DQN(lr=0.05, **SMALL)))
    for lr in (0.5, 1e-4):  # The second is DQN's default.
        with pytest.raises(RLError, match=f"lr is {lr}, but optimizer has an lr of 0.05"):
            DQN(optimizer=adam, lr=lr)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda: PPO(lr_by_part={"critc": 1}), "critc has no parameters.*Did you mean critic"),
        (lambda: PPO(lr_by_part={"encoder": 1}), "encoder has no parameters"),
        (lambda: PPO(lr_by_part={"critic": -1}), "lr_by_part.critic must be a number"),
        (lambda: PPO(lr_by_part=0.1), "lr_by_part must map"),
        (lambda: DQN(lr_by_part={"actor": 1, "critic": 2}), "critic has none left"),
        (lambda: PPO(optimizer="LBFGS"), "LBFGS"),
        (lambda: configured(PPO, lambda s: [Adam(s.parameters()), SGD(s.parameters())]), "2 optimizers hold"),
    ],
)
def test_refusals(agent, message):
    with pytest.raises(RLError, match=message):
        trained(agent())


def test_what_has_no_effect_is_named():
    with pytest.warns(UserWarning, match=r"critic\S+ and 3 more will not be trained.*no optimizer holds"):
        assert one_update(configured(PPO, lambda s: Adam(s.actor.parameters())))["critic"] == 0
    agent = configured(PPO, lambda s: Adam(s.parameters()))
    agent.extra = nn.Parameter(torch.ones(1))
    with pytest.warns(UserWarning, match="extra will not be trained.*no objective trains"):
        trained(agent)
    with pytest.warns(UserWarning, match="its own optimizers, without lr_by_part.actor, lr, optimizer"):
        trained(
            configured(PPO, lambda s: Adam(s.parameters()), lr=0.5, lr_by_part={"actor": 2}, optimizer=SGD)
        )


def test_own_optimizer_follows_the_schedule_that_it_starts_from():
    own = configured(DQN, lambda s: Adam(s.parameters(), s.lr.number), lr={"start": 0.01})
    assert_same(trained(own), trained(DQN(lr={"start": 0.01}, **SMALL)))


class TorchsAdam(Adam):
    """A subclass steps through torch's own code, so it is what the fast step must equal."""


def set_group(**values):
    return lambda trainer, _: trainer.optimizers[0].param_groups[0].update(values)


def shrink(_, agent):
    for parameter in agent.actor.parameters():
        parameter.data = 0.5 * parameter.data


def transpose_memory(_, agent):
    weight = agent.actor.network.body[0].weight
    weight.data = weight.data.T.contiguous().T


def replace_layer(_, agent):
    agent.actor.network.body[0] = nn.Linear(4, 16)


def zero_moments(trainer, _):
    for state in trainer.optimizers[0].state.values():
        state["exp_avg"] = torch.zeros_like(state["exp_avg"])


CHANGES = {
    "lr": set_group(lr=0.05),
    "betas": set_group(betas=(0.1, 0.5), eps=0.1),
    "decay": set_group(weight_decay=5.0),
    "maximize": set_group(maximize=True),
    "cleared": lambda trainer, _: trainer.optimizers[0].state.clear(),
    "moments": zero_moments,
    "frozen": lambda _, agent: agent.actor.network.body[0].requires_grad_(False),
    "rebound": shrink,
    "layout": transpose_memory,
    "layer": replace_layer,
    "limit": lambda _, agent: setattr(agent, "max_grad_norm", 1e-7),
    "attribute": lambda _, agent: setattr(agent, "value_coef", 0.0),
}


@pytest.mark.parametrize(
    ("change", "compile"),
    [(name, False) for name in CHANGES] + [pytest.param(n, True, marks=pytest.mark.slow) for n in CHANGES],
)
def test_a_change_in_mid_run_has_the_effect_that_it_has_on_torchs_adam(change, compile):
    def run(change, **options):
        return weights(trained(PPO(lr=0.01, **SMALL, **options), Midway(change)))

    expected = run(CHANGES[change], optimizer=TorchsAdam)
    assert torch.allclose(run(CHANGES[change], optimizer=Adam, compile=compile), expected, atol=1e-4)
    if change != "layout":
        assert not torch.allclose(run(lambda *_: None, optimizer=Adam), expected, atol=1e-3)


def test_a_cleared_state_restarts_and_is_saved():
    trained(PPO(**SMALL), Midway(CHANGES["cleared"]), save="a.ckpt")
    states = torch.load("a.ckpt")["optimizer_states"][0]["state"]
    assert [state["step"] for state in states.values()] == [8] * 8


def test_a_written_rate_takes_over_from_the_schedule():
    with pytest.warns(UserWarning, match="no longer follows lr"):
        agent = trained(PPO(lr={"start": 0.01}, **SMALL), midway := Midway(set_group(lr=0)))
    assert torch.equal(weights(agent.actor), midway.actor)


@either_mode
@pytest.mark.parametrize("name", ["PPO", "SAC", "DQN"])
def test_freezing_all_of_the_actor(name, compile):
    midway = Midway(lambda _, agent: agent.actor.requires_grad_(False))
    agent = trained(tiny(name, compile=compile)[0], midway)
    assert torch.equal(weights(agent.actor), midway.actor)


@either_mode
def test_unfreezing_trains_from_then_on_at_the_parts_rate(compile):
    agent = PPO(lr_by_part={"actor": 0.02}, optimizer="Adam", compile=compile, **SMALL)
    first = first_weights(agent)
    agent.actor.requires_grad_(False)
    thaw = Midway(lambda _, agent: agent.actor.requires_grad_(True))
    trained(agent, thaw, frames=96, batch_size=32, passes=1)
    assert moved(agent, first)["actor"] == pytest.approx(0.02, rel=1e-3)


def add_group(trainer, agent):
    agent.critic.requires_grad_(True)
    trainer.optimizers[0].add_param_group({"params": agent.critic.parameters(), "lr": 0.03})


@pytest.mark.filterwarnings("ignore:.*no longer follows")
@pytest.mark.parametrize(
    "change",
    [
        set_group(lr=0.05, betas=(0.5, 0.5)),
        add_group,
        lambda _, agent: agent.critic.requires_grad_(True),
        lambda _, agent: agent.actor.requires_grad_(False),
        lambda _, agent: agent.actor.eval(),
    ],
    ids=["written", "added", "thawed", "frozen", "eval"],
)
def test_a_run_resumes_exactly_after_a_change(change):
    def run(*callbacks, **options):
        agent = PPO(lr={"start": 0.01}, network={"class": "MLP", "hidden": [8], "dropout": 0.3})
        agent.build_networks(data_for("CartPole-v1", 1)).critic.requires_grad_(False)
        return trained(agent, *callbacks, frames=192, **options)

    run(Midway(change), max_steps=4, save="a.ckpt")
    assert_same(run(ckpt_path="a.ckpt"), whole := run(Midway(change)))
    assert first_difference(whole, run())


def test_new_arguments_win_on_resume():
    def group(**options):
        agent = trained(PPO(**SMALL, **options), frames=192, ckpt_path="a.ckpt")
        (optimizer,) = agent.trainer.optimizers
        return optimizer.param_groups, {int(state["step"]) for state in optimizer.state.values()}

    trained(PPO(optimizer={"class": "AdamW", "weight_decay": 0.5}, **SMALL), save="a.ckpt")
    groups, steps = group(
        optimizer={"class": "AdamW", "weight_decay": 0.25}, lr=0.1, lr_by_part={"critic": 2}
    )
    assert ([(g["lr"], g["weight_decay"]) for g in groups], steps) == ([(0.1, 0.25), (2, 0.25)], {24})
    with pytest.warns(UserWarning, match="state of AdamW, so RMSprop starts afresh"):
        assert group(optimizer="RMSprop")[1] == {8}
    with pytest.raises(RLError, match="gives 2 optimizers, and the checkpoint holds 1"):
        own = configured(PPO, lambda s: [Adam(s.actor.parameters()), Adam(s.critic.parameters())])
        trained(own, frames=192, ckpt_path="a.ckpt")


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
@either_mode
def test_a_part_in_eval_mode_stays_there(compile):
    class Pretrained(nn.Sequential):
        def __init__(self, space):
            super().__init__(nn.Linear(1, 4), nn.BatchNorm1d(4))
            self.requires_grad_(False).eval()

    agent = SAC(encoders={"observation": Pretrained}, compile=compile, **SMALL)
    modes = set()
    look = LambdaCallback(on_train_batch_end=lambda *_: modes.update(m.training for m in norms()))

    def norms():
        return [module for module in agent.modules() if isinstance(module, nn.BatchNorm1d)]

    options = {"callbacks": [look], "enable_checkpointing": False}
    env = functools.partial(toys.Counter, continuous=True)
    fit(agent, env, 80, None, options, val_episodes=1, frames_per_epoch=20, **REPLAY)
    assert (len(norms()), modes) == (1, {False})
    assert not any(norm.running_mean.any() for norm in norms())
