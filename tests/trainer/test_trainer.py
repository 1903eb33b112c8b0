"""The stock Trainer's features, with cycles as batches and frames as x."""

import csv
import datetime
import functools
import pathlib

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_rl import DQN, PPO, SAC, Objective, RLDataModule
from tests import toys
from tests.helpers import (
    AGENTS,
    REPLAY,
    SMALL,
    assert_same,
    check_resume,
    digest,
    first_difference,
    fit,
    float16,
    mostly_slow,
    rows,
    tiny,
    weights,
)
from tests.internals import engine_of


def test_the_contract_with_a_default_trainer():
    agent, data = (
        SAC(**SMALL),
        RLDataModule("Pendulum-v1", total_frames=120, val_episodes=1, test_episodes=1),
    )
    trainer = L.Trainer(accelerator="cpu")
    trainer.fit(agent, data)
    (tested,) = trainer.test(agent, data)
    assert tested["test/length"] == 200
    assert -16.3 * 200 < tested["test/return"] < 0  # A step of Pendulum costs at most 16.3.
    assert (data.frames, len(data.buffer), trainer.current_epoch) == (120, 120, 20)
    sample = data.buffer.sample(5)
    for key in ("reward", "terminated", "truncated", "done"):
        assert sample["next", key].shape == (5, 1)
    loaded, observation = (SAC.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), [1, 0, 0])
    assert loaded.act(observation) == agent.act(observation) != agent.act(observation, deterministic=False)


def test_frames_are_counted_once_and_are_the_x_axis():
    steps = []

    class Counted(toys.Counter):
        def step(self, action):
            steps.append(self)
            return super().step(action)

    class Three(SAC):
        def objectives(self):
            return [*super().objectives(), Objective("third", self.critic_loss, [self.critic])]

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)
            self.log("own", float(self.frames))

    options = REPLAY | {"frames_per_cycle": 7, "val_episodes": 1, "frames_per_epoch": 70}
    _, trainer = fit(Three(**SMALL), lambda: Counted(continuous=True), 300, None, {"logger": True}, **options)
    assert steps.count(steps[0]) == 300
    assert trainer.global_step == 43
    with (pathlib.Path(trainer.log_dir) / "metrics.csv").open() as file:
        logged = list(csv.DictReader(file))
    assert [int(row["step"]) for row in logged if row["val/return"]] == [70, 140, 210, 280, 300]
    assert {float(row["own"]) - int(row["step"]) for row in logged if row["own"]} == {0}
    events = EventAccumulator(trainer.log_dir).Reload()
    assert events.Scalars("train/return")[-1].step == events.Scalars("third/loss")[-1].step == 300
    assert trainer.log_every_n_steps == 50


def test_updates_follow_the_ratio_after_warm_up():
    agent = DQN(**SMALL)
    fit(agent, "CartPole-v1", 140, frames_per_cycle=3, updates_per_frame=0.1, learning_starts=40)
    assert engine_of(agent).updates == 10


def test_more_than_a_thousand_epochs():
    data, _ = fit(
        DQN(**SMALL), toys.Counter, 1010, frames_per_cycle=1, frames_per_epoch=1, learning_starts=1005
    )
    assert data.frames == 1010


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({"max_steps": 13}, 52),
        ({"max_epochs": 2}, 80),
        ({"fast_dev_run": True}, 4),
        ({"max_time": {"seconds": 1e-4}}, 4),
    ],
)
@pytest.mark.filterwarnings("ignore:The run ended at frame 4 before any update")
def test_limits(options, frames):
    data, _ = fit(
        DQN(**SMALL), toys.Counter, 400, None, options, frames_per_epoch=40, val_episodes=1, **REPLAY
    )
    assert data.frames == frames


@pytest.mark.parametrize("monitor", ["val/return", "train/return"])
def test_early_stopping(monitor):
    stop = {"callbacks": [EarlyStopping(monitor, mode="max", patience=2)]}
    data, _ = fit(DQN(**SMALL), toys.Counter, 400, None, stop, frames_per_epoch=40, val_episodes=1, **REPLAY)
    assert data.frames == 120


@pytest.mark.parametrize(
    ("trigger", "steps"),
    [
        ({"every_n_train_steps": 5}, [5, 10, 15]),
        ({"train_time_interval": datetime.timedelta(microseconds=1)}, range(1, 16)),
    ],
)
def test_model_checkpoint_triggers(trigger, steps):
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **trigger)
    fit(SAC(**SMALL), "Pendulum-v1", 60, None, {"callbacks": [saver]}, **REPLAY)
    assert {path.stem for path in pathlib.Path("saved").iterdir()} == {f"step={n}" for n in steps}


@pytest.mark.parametrize("name", mostly_slow(AGENTS, quick=["PPO", "CrossQ", "Rainbow"]))
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.float32), ("64-true", torch.float64)])
def test_precision(name, precision, dtype):
    agent, env, sizes = tiny(name, normalize_observations=True, normalize_rewards=True)
    data, trainer = fit(agent, env, 96, None, {"precision": precision}, val_episodes=1, **sizes)
    assert data.buffer.sample(1)["next", "reward"].dtype == dtype
    trainer.save_checkpoint("a.ckpt")
    loaded = type(agent).load_from_checkpoint("a.ckpt")
    assert {parameter.dtype for parameter in loaded.parameters()} == {dtype}
    assert_same(loaded, agent)
    if dtype == torch.float64:
        assert not torch.equal(weights(agent), weights(agent).float().double())
    else:
        full = tiny(name, normalize_observations=True, normalize_rewards=True)[0]
        fit(full, env, 96, **sizes)
        assert first_difference(full, agent)


@pytest.mark.parametrize("limit", [None, 0.01])
def test_float16_unscales_before_it_clips(limit):
    def learnt(options):
        agent = DQN(optimizer="SGD", lr=0.1, max_grad_norm=limit, **SMALL)
        fit(agent, toys.Counter, 44, None, options, **REPLAY)
        return weights(agent.actor)

    assert torch.allclose(learnt(float16(256.0)), learnt({}), atol=2e-3 if limit is None else 2e-5)


def test_float16_skips_overflows_and_resumes_with_its_scale():
    whole, _ = check_resume(lambda: DQN(**SMALL), "CartPole-v1", 120, 20, lambda: float16(2.0**24), **REPLAY)
    assert 10 < next(iter(whole.optimizers[0].state.values()))["step"] < 40


def test_own_network_optimizer_and_schedule():
    def network(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))

    optimizer = functools.partial(torch.optim.SGD, momentum=0.5)
    agent = SAC(network=network, optimizer=optimizer, lr=lambda frames: frames * 1e-5)
    _, trainer = fit(agent, "Pendulum-v1", 60, **REPLAY)
    group = trainer.optimizers[0].param_groups[0]
    assert (group["momentum"], group["lr"]) == (0.5, pytest.approx(56e-5))
    assert agent.actor.network.body[1].num_batches_tracked == 10


def test_the_buffer_is_raw_and_losses_see_normalised_data():
    agent = DQN(normalize_observations=True, normalize_rewards=True, gamma=0.5, **SMALL)
    data, _ = fit(agent, toys.Counter, 60, **REPLAY)
    raw = rows(data)[:3]
    prepared = agent.prepare(raw)
    assert raw["observation"].flatten().tolist() == [0, 1, 2]
    assert prepared["observation"].flatten().tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    # Discounted returns are 1, 1.5 and 1.75.
    assert prepared["next", "reward"].flatten().tolist() == pytest.approx([1 / 0.311805] * 3, rel=1e-4)


def test_replay_takes_the_raw_size_of_its_fields():
    data, _ = fit(SAC(**SMALL), "Pendulum-v1", 100, buffer_size=50, **REPLAY)
    held = sum(field.untyped_storage().nbytes() for field in data.buffer.storage.fields.values())
    assert held == 50 * (12 + 12 + 4 + 4 + 3)


def test_a_second_fit_starts_a_new_run_from_the_same_weights():
    agent = PPO(**SMALL)
    fit(agent, "CartPole-v1", 64)
    before = digest(agent)
    assert fit(agent, "CartPole-v1", 32)[0].frames == 32
    assert digest(agent) != before


def test_cycles_per_step_changes_nothing_but_the_step_count():
    def run(cycles):
        agent = SAC(normalize_observations=True, lr={"start": 1e-2}, **SMALL)
        _, trainer = fit(agent, "Pendulum-v1", 100, cycles_per_step=cycles, **REPLAY)
        return agent, trainer.global_step

    (one, steps), (ten, fewer) = run(1), run(10)
    assert_same(one, ten)
    assert (steps, fewer) == (25, 3)
