"""Batches that nothing watches skip Lightning's loop, and nothing can tell."""

import datetime

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, RLDataModule, default_callbacks
from lightning_rl.trainer import unwatched
from tests.helpers import SMALL, digest, trainer

SIZES = {"frames_per_cycle": 1, "batch_size": 8, "learning_starts": 20, "updates_per_frame": 0.5, "seed": 0}
SIZES |= {"total_frames": 100, "frames_per_epoch": 40, "frames_per_log": 25, "val_episodes": 1}


@pytest.fixture(autouse=True)
def no_hurry(monkeypatch):
    monkeypatch.setattr(unwatched, "SECONDS", 1e6)


class Watcher(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, agent, *_):
        self.seen.append(agent.frames)


class Validations(L.Callback):
    def __init__(self):
        self.at = []

    def on_validation_end(self, trainer, agent):
        self.at.append((trainer.current_epoch, trainer.global_step, agent.frames))


def run(folder, *callbacks, agent=None, ckpt_path=None, postproc=(), **options):
    """All that a fit leaves behind, and how many batches Lightning's loop made."""
    agent, validations, turns = agent or DQN(**SMALL), Validations(), []
    options["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    fitted = trainer(callbacks=[validations, *callbacks], default_root_dir=folder, **options)
    loop = fitted.fit_loop.epoch_loop
    loop.on_iteration_done = lambda done=loop.on_iteration_done: (turns.append(1), done())
    fitted.fit(agent, RLDataModule("CartPole-v1", postproc=postproc, **SIZES), ckpt_path=ckpt_path)
    fitted.save_checkpoint(folder / "end.ckpt")
    return (digest(agent), validations.at, torch.load(folder / "end.ckpt")["loops"]), len(turns)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_steps": 57}, {"limit_train_batches": 13, "max_epochs": 3}, {"max_time": {"hours": 1}}],
    ids=str,
)
def test_counters_validations_and_weights_are_those_of_a_watched_run(tmp_path, options):
    plain, every = run(tmp_path, watcher := Watcher(), **options)
    fast, few = run(tmp_path, **options)
    assert fast == plain
    assert watcher.seen == list(range(1, every + 1))
    assert few < every / 4


def test_the_default_callbacks_and_a_timed_checkpoint_do_not_watch(tmp_path):
    timed = ModelCheckpoint(tmp_path, train_time_interval=datetime.timedelta(hours=1))
    assert run(tmp_path, *default_callbacks(tmp_path), timed, enable_progress_bar=True)[1] < 25


def test_a_run_resumed_in_mid_epoch_ends_its_epochs_where_a_watched_one_does(tmp_path):
    run(tmp_path, max_steps=57)
    start = (tmp_path / "end.ckpt").rename(tmp_path / "start.ckpt")
    fast, few = run(tmp_path, ckpt_path=start)
    assert fast == run(tmp_path, Watcher(), ckpt_path=start)[0]
    assert few < 10


def test_checkpoints_by_steps_are_all_saved(tmp_path):
    run(tmp_path, ModelCheckpoint(tmp_path / "all", "{step}", every_n_train_steps=30, save_top_k=-1))
    assert {path.stem for path in (tmp_path / "all").iterdir()} == {"step=30", "step=60", "step=90"}


@pytest.mark.parametrize(
    "options", [{"val_check_interval": 1}, {"val_check_interval": "00:01:00:00"}], ids=str
)
def test_a_validation_interval_sees_every_batch(tmp_path, options):
    assert run(tmp_path, max_steps=24, **options)[1] == 24


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
@pytest.mark.parametrize("hook", ["training_step", "on_train_batch_start", "on_after_batch_transfer"])
def test_an_agents_hook_sees_every_batch(tmp_path, hook):
    calls = []

    def counted(self, *args):
        calls.append(self.trainer.training)
        return getattr(DQN, hook)(self, *args)

    run(tmp_path, agent=type("Mine", (DQN,), {hook: counted})(**SMALL))
    assert sum(calls) == 100


def test_a_stop_that_a_loss_asks_for_is_not_late(tmp_path):
    class Stopping(DQN):
        def prepare(self, batch, **options):
            self.trainer.should_stop |= self.frames > 30
            return super().prepare(batch, **options)

    assert run(tmp_path, agent=Stopping(**SMALL))[0] == run(tmp_path, Watcher(), agent=Stopping(**SMALL))[0]


@pytest.mark.parametrize("by", ["subclass", "postproc"])
def test_a_change_that_the_users_code_makes_within_a_cycle_is_not_late(tmp_path, by):
    def clipped_from(frame, *callbacks):
        def clip(chunk):
            if agent.frames >= frame:
                agent.max_grad_norm = 1e-3
            return chunk

        class Clipping(DQN):
            def prepare(self, batch, **options):
                return super().prepare(clip(batch), **options)

        agent, steps = (Clipping(**SMALL), []) if by == "subclass" else (DQN(**SMALL), [clip])
        return run(tmp_path, *callbacks, agent=agent, postproc=steps)[0]

    assert clipped_from(28) == clipped_from(28, Watcher()) != clipped_from(38)
