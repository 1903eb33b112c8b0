"""No run destroys the files of another."""

import os
import pathlib
import shlex
import signal
import sys

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_rl import DQN, PPO, RLError, RLModule, default_callbacks
from lightning_rl.cli.main import main
from tests.helpers import REPLAY, ROLLOUT, SMALL, data_for, fit

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def run(cls=PPO, frames=64, ckpt_path=None, **options):
    sizes = (ROLLOUT if cls.on_policy else REPLAY) | {"val_episodes": 1, "frames_per_epoch": 32}
    options = {"callbacks": default_callbacks("run")[:2]} | options
    return fit(cls(**SMALL), "CartPole-v1", frames, ckpt_path, options, **sizes)[1]


def contents(folder, pattern="*.ckpt"):
    return {path.name: path.read_bytes() for path in pathlib.Path(folder).glob(pattern)}


def test_a_new_run_moves_the_checkpoints_that_it_finds():
    found = []
    for cls in (PPO, DQN, PPO):
        run(cls)
        found.append(contents("run"))
    assert [contents("run/earlier/0"), contents("run/earlier/1")] == found[:2]
    assert [*map(len, found)] == [2, 2, 2]
    run(DQN, fast_dev_run=True)
    assert contents("run") == found[2]


def test_a_resume_goes_on_in_place_unless_it_would_replace_later_work():
    run().save_checkpoint("at_64.ckpt")
    run(frames=96, ckpt_path="at_64.ckpt")
    run(frames=128, ckpt_path="run/last.ckpt")
    assert not pathlib.Path("run/earlier/0/last.ckpt").exists()
    later = contents("run")
    run(frames=96, ckpt_path="at_64.ckpt")
    assert later in map(contents, pathlib.Path("run/earlier").iterdir())


def test_going_on_from_the_weights_alone_keeps_the_whole_run():
    run().save_checkpoint("weights.ckpt", weights_only=True)
    whole = contents("run")
    run(frames=96, ckpt_path="weights.ckpt")
    assert contents("run/earlier/0") == whole


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_save_on_a_signal_keeps_another_runs_file():
    run(callbacks=default_callbacks(".")[1:2])
    before = contents(".")
    stop = LambdaCallback(on_train_batch_start=lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit):
        run(DQN, callbacks=[stop], enable_checkpointing=False)
    assert contents("earlier/0") == before != contents(".")


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_logs_in_a_folder_with_a_fixed_version_are_kept(logger):
    trainer = run(logger=logger("logs", "", "mine"))
    trainer.test(trainer.lightning_module, trainer.datamodule, verbose=False)
    before = contents("logs/mine", "*.csv")
    assert b"train/return" in before["metrics.csv"] and b"test/return" in before["metrics.csv"]
    run(DQN, logger=logger("logs", "", "mine"))
    assert contents("logs/mine/earlier/0", "*.csv") == before


def test_without_a_logger_the_users_own_config_is_kept():
    text = (
        "model: PPO  # Mine.\ndata: {env: CartPole-v1, total_frames: 8, test_episodes: 0, val_episodes: 0}\n"
    )
    pathlib.Path("config.yaml").write_text(text)
    main(["fit", "--config=config.yaml", "--trainer.logger=false", "--trainer.accelerator=cpu"])
    assert pathlib.Path("config.yaml").read_text() == text
    assert "frames_per_cycle: 2048" in pathlib.Path("config-v1.yaml").read_text()


def test_a_trainer_takes_a_second_fit_only_from_a_checkpoint():
    trainer = run()
    with pytest.raises(RLError, match="This Trainer has run a fit already"):
        trainer.fit(PPO(**SMALL), data_for("CartPole-v1", 64, **ROLLOUT))
    data = data_for("CartPole-v1", 96, val_episodes=1, frames_per_epoch=32, **ROLLOUT)
    trainer.fit(PPO(**SMALL), data, ckpt_path="run/last.ckpt")
    assert data.frames == 96


OWN = """
import os, signal, gymnasium, lightning_rl
class Mine(lightning_rl.DQN):
    def on_train_batch_start(self, *_):
        if self.frames == 120 and not self.trainer.ckpt_path:
            os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_command_that_a_stopped_run_prints_goes_on_with_it(said):
    pathlib.Path("own_agent.py").write_text(OWN)
    pathlib.Path("own_env.py").write_text(
        "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')"
    )
    words = (
        "fit --model own_agent.Mine --data.env own_env.make --data.total_frames 200 --data.test_episodes 0"
    )
    with pytest.raises(SystemExit):
        main([*words.split(), "--data.val_episodes=0", "--trainer.default_root_dir=my runs"])
    del sys.modules["own_agent"], sys.modules["own_env"]
    program, *words = shlex.split(said.text.rpartition("The command is: ")[2].splitlines()[0])
    main(words)
    assert (program, RLModule.load_from_checkpoint(words[-1]).frames) == ("lightning-rl", 200)
