import pathlib

import pytest

from lightning_rl import RLCLI, RLError, report
from tests.cli.sweeps import Pole, agent_in, write_config
from tests.helpers import assert_same, first_difference, weights

pytestmark = pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
SCHEDULE = "--schedule={100: {model.lr: 0.01}, 384: {model.gamma: 0.5}}"


def fit(root, *words):
    return RLCLI(
        args=["fit", "--config=c.yaml", "--data.seed=0", f"--trainer.default_root_dir={root}", *words]
    )


def test_a_change_applies_from_the_end_of_its_epoch():
    write_config(total_frames=384)
    frozen = fit("frozen", "--schedule={200: {model.lr: 0}}")
    assert frozen.model.frames == 384 and "test/return" in frozen.result
    fit("short", "--data.total_frames=256")
    assert weights(agent_in("frozen")).equal(weights(agent_in("short")))


@pytest.mark.slow
def test_pauses_alone_change_nothing_and_the_parts_are_one_run():
    write_config()
    fit("plain")
    fit("paused", "--schedule={128: {}, 300: {}}")
    assert_same(agent_in("paused"), agent_in("plain"))
    assert len(list(pathlib.Path("paused").rglob("metrics.csv"))) == 3
    assert report("paused").count("PPO") == 1


@pytest.mark.slow
def test_a_resume_needs_the_schedule_and_then_follows_it(monkeypatch):
    write_config(val_episodes=0)
    fit("whole", SCHEDULE)
    monkeypatch.setattr(Pole, "steps_left", 300)
    with pytest.raises(SystemExit):
        fit("broken", SCHEDULE)
    last = f"--ckpt_path={next(pathlib.Path('broken').rglob('last.ckpt'))}"
    with pytest.raises(RLError, match="follows a schedule"):
        RLCLI(args=["fit", "--import=tests.cli.sweeps", last])
    fit("unchanged", last, "--schedule=null")
    fit("null", SCHEDULE, last)
    assert_same(agent_in("broken"), agent_in("whole"))
    assert first_difference(agent_in("unchanged"), agent_in("whole"))
    assert agent_in("broken").gamma == 0.5


@pytest.mark.parametrize(("step", "is_signal"), [(30, True), (100, True), (150, False)])
def test_a_stop_beside_the_last_change_neither_moves_nor_loses_it(step, is_signal, monkeypatch):
    """The epoch ends at 128. The last.ckpt is from within it, from its last batch, or from the pause."""
    write_config(total_frames=192, val_episodes=0, test_episodes=0)
    fit("whole", schedule := "--schedule={60: {model.lr: 0.01}}")
    monkeypatch.setattr(Pole, "steps_left", step)
    monkeypatch.setattr(Pole, "sends_signal", is_signal)
    with pytest.raises(SystemExit):
        fit("broken", schedule)
    last = f"--ckpt_path={next(pathlib.Path('broken').rglob('last.ckpt'))}"
    with pytest.raises(RLError, match="follows a schedule"):
        RLCLI(args=["fit", "--import=tests.cli.sweeps", last])
    fit("null", schedule, last)
    assert_same(agent_in("broken"), agent_in("whole"))


def test_a_change_within_the_last_epoch_is_warned_of():
    write_config(total_frames=128, val_episodes=0, test_episodes=0)
    with pytest.warns(UserWarning, match="--model.lr=0.01 had no effect"):
        fit("run", "--schedule={60: {model.lr: 0.01}}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--schedule=[1]"], "must give options for each frame"),
        (["--schedule={soon: {model.lr: 1}}"], "a frame must be a whole number"),
        (["--schedule={100: {lr: 1}}"], "lr must be an option under model"),
        (["--schedule={100: {model.gama: 1}}"], "Did you mean gamma"),
        (["--schedule={640: {model.lr: 1}}"], "frame 640 is not below total_frames"),
        ([SCHEDULE, "--trainer.enable_checkpointing=false"], "goes on from last.ckpt"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_before_training(words, message):
    write_config()
    with pytest.raises(RLError, match=message):
        fit("run", *words)
    assert not list(pathlib.Path().rglob("*.ckpt"))
