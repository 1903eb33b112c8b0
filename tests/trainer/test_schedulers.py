"""Schedulers step as under automatic optimization, with an update for a step."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.optim import lr_scheduler

from lightning_rl import GRPO, PPO, SAC, RLError
from tests import toys
from tests.helpers import ROLLOUT, SMALL, first_difference, fit, trained, weights


def scheduled(make, cls=PPO, members=None, lr=0.01, **config):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr)
        self.scheduler = make(optimizer, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.scheduler} | config}

    return type("Own", (cls,), {"configure_optimizers": configure_optimizers} | (members or {}))(**SMALL)


def halving(optimizer, _):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def plateau(optimizer, _):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)


def rate(agent):
    return agent.scheduler.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("cls", "config", "steps"),
    [
        (PPO, {"interval": "step"}, 16),
        (PPO, {"interval": "step", "frequency": 3}, 5),
        (PPO, {}, 2),
        (PPO, {"frequency": 2}, 1),
        (SAC, {"interval": "step"}, 44),  # Once for both objectives, and not in warm-up.
    ],
)
def test_how_often_it_steps(cls, config, steps):
    agent = trained(scheduled(halving, cls, **config), frames_per_epoch=64)
    assert (agent.scheduler.last_epoch, rate(agent)) == (steps, 0.01 * 0.5**steps)


def test_the_rate_changes_from_the_very_next_update():
    once = scheduled(lambda o, _: lr_scheduler.LambdaLR(o, lambda update: float(update < 1)), interval="step")
    one_update = trained(scheduled(halving), frames=32, batch_size=32, passes=1)
    assert torch.equal(weights(trained(once, batch_size=32, passes=3)), weights(one_update))


def test_an_epochs_rate_is_there_when_the_epoch_starts():
    seen = []
    look = LambdaCallback(on_train_epoch_start=lambda _, agent: seen.append(rate(agent)))
    trained(scheduled(halving), look, frames_per_epoch=32)
    assert seen == [0.01, 0.005, 0.0025, 0.00125]


def test_an_epoch_of_whole_episodes_steps_it_once():
    seen = []
    look = LambdaCallback(on_train_epoch_start=lambda _, agent: seen.append(rate(agent)))
    options = {"callbacks": [look], "enable_checkpointing": False}
    # A cycle has four episodes of three steps, and thus stands for three batches.
    fit(scheduled(halving, GRPO), toys.Counter, 96, None, options, group_size=2, frames_per_epoch=24)
    assert seen == [0.01, 0.005, 0.0025, 0.00125]


def one_cycle(optimizer, trainer):
    return lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=trainer.estimated_stepping_batches)


@pytest.mark.parametrize(("cls", "limit", "updates"), [(PPO, -1, 16), (PPO, 3, 12), (SAC, -1, 44)])
def test_estimated_stepping_batches_counts_updates(cls, limit, updates):
    agent = trained(scheduled(one_cycle, cls, interval="step"), max_steps=limit)
    assert agent.scheduler.total_steps == agent.scheduler.last_epoch == updates


def on_counter(agent, **options):
    """Every validation returns 3."""
    fit(agent, toys.Counter, 128, val_episodes=1, frames_per_epoch=32, **ROLLOUT | options)
    return agent


def test_a_plateau_scheduler_reads_its_monitor():
    agent = on_counter(scheduled(plateau, monitor="val/return"))
    assert (agent.scheduler.best, rate(agent)) == (3, 0.01 / 8)
    assert on_counter(scheduled(plateau, monitor="train/return", interval="step")).scheduler.last_epoch == 12
    with pytest.raises(RLError, match=r"val/retrun has not been logged. Did you mean val/return"):
        on_counter(scheduled(plateau, monitor="val/retrun"))
    with pytest.warns(UserWarning, match="later has not been logged"):
        assert rate(on_counter(scheduled(plateau, monitor="later", strict=False))) == 0.01


@pytest.mark.parametrize(("hook", "calls"), [("on_train_epoch_end", 2), ("on_train_batch_end", 4)])
def test_one_that_the_user_steps_is_not_stepped_twice(hook, calls):
    agent = scheduled(halving, members={hook: lambda self, *_: self.lr_schedulers().step()})
    assert trained(agent, frames_per_epoch=64).scheduler.last_epoch == calls


def test_a_user_who_starts_to_step_it_late_is_refused():
    members = {"on_train_batch_end": lambda self, *_: self.lr_schedulers().step()}
    with pytest.raises(RLError, match="Your code steps ExponentialLR, which the fit has stepped too"):
        trained(scheduled(halving, members=members, interval="step"))


def test_lr_scheduler_step_is_called():
    members = {"lr_scheduler_step": lambda self, scheduler, metric: [scheduler.step(), scheduler.step()]}
    assert trained(scheduled(halving, members=members)).scheduler.last_epoch == 2


@pytest.mark.filterwarnings("ignore:(Be aware|Checkpoint directory)")
@pytest.mark.parametrize(
    ("make", "config"),
    [
        (one_cycle, {"interval": "step"}),
        (
            lambda o, _: lr_scheduler.LambdaLR(o, lambda n: np.cos(n / 9) ** 2),
            {"interval": "step", "frequency": 3},
        ),
        (lambda o, _: lr_scheduler.MultiStepLR(o, [1, 2]), {}),
        (plateau, {"monitor": "val/return"}),
    ],
    ids=["one-cycle", "numpy", "epochs", "plateau"],
)
def test_it_resumes_exactly_from_any_moment(make, config):
    def run(ckpt_path=None, *savers):
        agent, options = scheduled(make, **config), {"callbacks": list(savers)} if savers else {}
        fit(agent, toys.Counter, 256, ckpt_path, options, val_episodes=1, frames_per_epoch=64, **ROLLOUT)
        return agent

    savers = [
        ModelCheckpoint("batch", "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint("validation", "{step}", "val/return", save_top_k=-1, save_on_train_epoch_end=False),
        ModelCheckpoint("epoch", "{step}", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    whole = run(None, *savers)
    for path in ("batch/step=3", "batch/step=4", "validation/step=4", "epoch/step=4"):
        resumed = run(f"{path}.ckpt")
        assert first_difference(resumed, whole) is None, path
        assert resumed.scheduler.last_epoch == whole.scheduler.last_epoch, path


def test_a_new_rate_under_a_saved_scheduler_is_refused():
    trained(scheduled(halving), save="a.ckpt")
    with pytest.raises(RLError, match=r"lr: .* from a rate of 0.01, and cannot take 0.5"):
        trained(scheduled(halving, lr=0.5), frames=192, ckpt_path="a.ckpt")
