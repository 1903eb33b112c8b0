"""Held-out episodes stay held out, and a run on a log goes on in an env."""

import pathlib

import pandas
import pytest
import torch

from examples import shop
from lightning_rl import IQL, RLCLI, RLError, RLModule
from tests.helpers import SMALL, data_for, fit, trainer, weights
from tests.internals import internals

pytestmark = pytest.mark.filterwarnings("ignore:The held-out log")
COLUMNS = {"observation": ["stock", "forecast"], "action": "order", "reward": "profit", "episode": "store"}
SIZES = {"columns": COLUMNS, "batch_size": 8, "val_episodes": 10, "test_episodes": 100}


@pytest.fixture
def log():
    shop.write_log("sales.csv", 40)
    return pandas.read_csv("sales.csv")


def logged(agent, log, ckpt_path=None, **options):
    """The mean return of the episodes that a test holds out, which tells one set of them from another."""
    data = data_for(None, 50, dataset=log, **SIZES | options)
    return trainer().test(agent, data, ckpt_path=ckpt_path, verbose=False)[0]["test/logged_return"]


def test_an_episode_keeps_its_side_when_the_log_is_sorted_or_cut(log):
    _, fitted = fit(IQL(**SMALL), None, 50, dataset=log, save_buffer=False, **SIZES)
    fitted.save_checkpoint("a.ckpt", weights_only=True)
    before, agent = logged(IQL(**SMALL), log), IQL.load_from_checkpoint("a.ckpt")
    trained_on = log.store.unique()[internals(agent).dataset_split["sides"].numpy() == 0]
    for changed in (log.sort_values(["store", "day"]), log[log.store != trained_on[0]]):
        assert logged(IQL(**SMALL), changed) != pytest.approx(before)
        assert logged(IQL(**SMALL), changed, "a.ckpt") == pytest.approx(before)
        assert logged(agent, changed) == pytest.approx(before)
        assert logged(IQL(init_from="a.ckpt"), changed) == pytest.approx(before)
    with pytest.raises(RLError, match=r"keep their sides\. That leaves 28 to train, 0 to validate"):
        logged(agent, log[log.store.isin(trained_on)])


def test_episodes_that_were_learnt_from_are_not_held_out_later(log):
    fit(agent := IQL(**SMALL), None, 50, dataset=log, held_out=0, **SIZES)
    with pytest.raises(RLError, match="held_out: the agent has learnt from this dataset"):
        logged(agent, log)


def test_a_run_on_a_log_goes_on_in_an_env_with_its_critics_and_keeps_its_best(log):
    def command(*words):
        return RLCLI(args=["fit", *words, "--trainer.accelerator=cpu", "--data.test_episodes=0"]).model

    folder = pathlib.Path("lightning_logs/version_0/checkpoints")
    first = ["--model=IQL", "--model.hidden=[8]", "--data.dataset=sales.csv", f"--data.columns={COLUMNS}"]
    command(*first, "--data.total_frames=50", "--data.frames_per_epoch=50")
    offline, best = RLModule.load_from_checkpoint(folder / "last.ckpt"), (folder / "best.ckpt").read_bytes()
    resume = [f"--ckpt_path={folder / 'last.ckpt'}", "--data.env=examples.shop.Shop", "--data.offline=false"]
    online = command(*resume, "--data.total_frames=100", "--model.lr=0")
    assert torch.equal(weights(online.critic), weights(offline.critic))
    assert best in [path.read_bytes() for path in folder.rglob("best.ckpt")]
    assert len(command(*resume, "--data.total_frames=150").trainer.datamodule.buffer) == 28 * 27 + 100
