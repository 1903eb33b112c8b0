"""A signal stops a run where a resume leaves nothing out."""

import signal

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, RLDataModule
from tests.helpers import SMALL, assert_same, trainer

SIZES = {"frames_per_cycle": 4, "batch_size": 8, "learning_starts": 8, "total_frames": 100, "seed": 0}
SIZES |= {"frames_per_epoch": 40, "val_episodes": 1}


class Signalling(L.Callback):
    def __init__(self, frame=None):
        self.frame, self.validated, self.ended = frame, [], []

    def on_train_batch_end(self, trainer, agent, *_):
        if agent.frames == self.frame:
            signal.raise_signal(signal.SIGTERM)

    def on_validation_end(self, trainer, agent):
        self.validated.append((trainer.current_epoch, agent.frames))

    def on_train_epoch_end(self, trainer, agent):
        self.ended.append(agent.frames)


def run(folder, callback, ckpt_path=None):
    saver = ModelCheckpoint(folder, "{step}", monitor="val/return", save_top_k=-1)
    fitted = trainer(callbacks=[callback, saver], default_root_dir=folder, enable_checkpointing=True)
    fitted.fit(agent := DQN(**SMALL), RLDataModule("CartPole-v1", **SIZES), ckpt_path=ckpt_path)
    return agent


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")
@pytest.mark.parametrize("frame", [36, 40, 100], ids=["mid-epoch", "last batch", "end of the run"])
def test_a_resume_has_every_validation_and_checkpoint_of_an_unbroken_run(tmp_path, frame):
    whole = run(tmp_path / "whole", unbroken := Signalling())
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        run(tmp_path / "broken", broken := Signalling(frame))
    assert_same(run(tmp_path / "broken", broken, tmp_path / "broken/last.ckpt"), whole)
    assert broken.validated == unbroken.validated == [(0, 40), (1, 80), (2, 100)]
    assert broken.ended == [40, 80, 100]
    assert {path.stem for path in (tmp_path / "broken").glob("step=*")} == {"step=10", "step=20", "step=25"}
