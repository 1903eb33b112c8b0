import os
import pathlib
import re
import signal
import subprocess
import sys
import time
import warnings

import gymnasium
import numpy as np
import pytest
import torch
import yaml

import lightning_rl
from benchmarks import kill_and_resume
from lightning_rl import RLModule
from lightning_rl.cli.main import main
from lightning_rl.core import configs
from tests.conftest import ROOT
from tests.helpers import digest, python

RUN = pathlib.Path("lightning_logs/version_0")
LAST, BEST = RUN / "checkpoints/last.ckpt", RUN / "checkpoints/best.ckpt"
TINY = "--model DQN --model.hidden [8] --data.env CartPole-v1 --data.total_frames 2e2 --data.seed 0"
TINY += " --data.val_episodes 1 --data.test_episodes 2 --data.frames_per_epoch 100"


def cli(words, *more):
    main([*words.split(), *map(str, more), "--trainer.accelerator=cpu"])


def weights(path=LAST):
    return digest(RLModule.load_from_checkpoint(path))


def test_a_run_ends_with_its_return_and_path_and_warns_of_nothing():
    done = python("-m", "lightning_rl", "fit", *TINY.split(), "--trainer.accelerator=cpu")
    ending = r"Test return: [\d.]+ \(mean of 2 episodes\)\n95% interval: .* to .*\nCheckpoint: .*best.ckpt\n"
    assert re.fullmatch(ending, done.stdout)
    first, *bar = filter(None, done.stderr.splitlines())
    assert first.startswith("Learner:")
    assert all("/200 frames" in line for line in bar)
    assert re.search(r"200/200 frames.* frames/s, .*return=\d", bar[-1])
    assert BEST.stat().st_size < LAST.stat().st_size / 2
    resolved = yaml.safe_load((RUN / "config.yaml").read_text())["data"]["init_args"]
    assert (resolved["batch_size"], resolved["learning_starts"]) == (32, 100)


def test_saved_and_printed_configs_give_the_same_run(capsys):
    options = ["--model.optimizer", "{class: RMSprop}", "--model.optimizer.alpha", "9e-1"]
    options += [
        "--model.lr",
        "{start: 1e-2}",
        "--data.postproc+",
        "ClipReward",
        "--data.roles.learner.threads=1",
    ]
    options += ["--model.network", "{class_path: MLP, init_args: {hidden: [5]}}"]
    with pytest.raises(SystemExit):
        cli(f"fit {TINY} --print_config", *options)
    pathlib.Path("printed.yaml").write_text(capsys.readouterr().out)
    cli(f"fit {TINY}", *options)
    cli("fit --config printed.yaml")
    cli("fit --config", RUN / "config.yaml")
    assert len({weights(path) for path in RUN.parent.glob("version_[012]/checkpoints/last.ckpt")}) == 1
    assert RLModule.load_from_checkpoint(LAST).actor.network.body[0].out_features == 5


def test_a_checkpoint_needs_no_other_argument_and_arguments_beside_it_win(capsys):
    cli(f"fit {TINY} --trainer.precision 64-true --trainer.default_root_dir whole")
    cli(f"fit {TINY} --trainer.precision 64-true --trainer.max_steps 37")
    cli("fit --ckpt_path", LAST)
    assert weights() == weights("whole" / LAST)
    cli("fit --data.total_frames 1_000 --model.gamma 0.5 --ckpt_path", LAST)
    agent = RLModule.load_from_checkpoint(LAST)
    assert (agent.frames, agent.gamma) == (1000, 0.5)
    assert len(list(RUN.rglob("metrics.csv"))) == 3
    printed = re.findall(r"Test return: (\S+)", capsys.readouterr().out)[-1]
    cli("test --ckpt_path", BEST)
    assert re.search(rf"test/return.*{printed}", capsys.readouterr().out)
    cli("validate --ckpt_path", BEST)
    assert "val/return" in capsys.readouterr().out


def test_a_moved_run_keeps_its_best_and_a_branch_leaves_the_run_alone():
    cli(f"fit {TINY} --data.env tests.toys.Match --data.val_episodes 20 --model.lr 0.03")
    moved = RUN.rename("moved") / "checkpoints"
    # At this rate, the next updates ruin the policy.
    cli("fit --import tests.toys --data.total_frames 300 --model.lr 100 --ckpt_path", moved / "last.ckpt")
    cli("fit --import tests.toys --data.total_frames 400 --ckpt_path", moved / "best.ckpt")
    paths = (moved / "best.ckpt", moved / "last.ckpt", LAST)
    assert [RLModule.load_from_checkpoint(path).frames for path in paths] == [200, 300, 400]


def test_max_time(capsys):
    cli(f"fit {TINY} --data.total_frames 1e6 --data.frames_per_epoch 1e6 --trainer.max_time 00:00:00:01")
    assert 0 < RLModule.load_from_checkpoint(LAST).frames < 1e6
    assert "Test return" in capsys.readouterr().out


def test_the_summary_takes_any_name_of_an_env(capsys):
    cli(f"fit {TINY} --data.total_frames 110 --data.test_envs", "{wind_high: {}}")
    assert "  wind_high: " in capsys.readouterr().out


def test_own_classes_from_the_current_folder(capsys, monkeypatch):
    pathlib.Path("mine.py").write_text(
        "import gymnasium, lightning_rl\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "class Mine(lightning_rl.DQN):\n"
        "    def __init__(self, note: str = '', **kwargs): super().__init__(**kwargs)\n"
    )
    cli(f"fit {TINY} --model mine.Mine --model.note a.txt --data.env mine.make")
    del sys.modules["mine"]
    with pytest.raises(SystemExit):
        cli("test --ckpt_path", LAST)
    assert "--import mine" in capsys.readouterr().err
    cli("fit --import mine --data.total_frames 300 --ckpt_path", LAST)
    agent = RLModule.load_from_checkpoint(LAST)
    assert (type(agent).__name__, agent.arguments["note"], agent.frames) == ("Mine", "a.txt", 300)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fitt", "Did you mean fit"),
        ("fit", "fit needs --data.env or --data.dataset"),
        ("fit --model PPO --data.total_frames 9", "env is required"),
        (f"fit {TINY} --model SACC", "--model: there is no SACC. Did you mean SAC"),
        (f"fit {TINY} --model nowhere.Agent", "cannot import nowhere"),
        (f"fit {TINY} --model.gama 1", "no option model.gama. Did you mean gamma"),
        (f"fit {TINY} --trainer.max_step 1", "max_step.*Did you mean max_steps"),
        (f"fit {TINY} --model.gamma high", "gamma.*high"),
        (f"fit {TINY} --model.gamma 7", "gamma must be a number from 0 to 1"),
        (f"fit {TINY} --data.total_frames 1.5", "total_frames"),
        (f"fit {TINY} --data.env Cartpole-v1", "Did you mean CartPole-v1"),
        (f"fit {TINY} --data.env Pendulum-v1", "needs Discrete actions"),
        (f"fit {TINY} --trainer.devices 0", "devices"),
        (f"fit {TINY} --trainer.precision 7", "precision"),
        (f"fit {TINY} --trainer.strategy fsdp", "fsdp.*ddp.*--trainer.strategy fsdp2"),
        (f"fit {TINY} --trainer.strategy deepspeed", "deepspeed.*ddp.*--trainer.strategy fsdp2"),
        (f"fit {TINY} --model.extensions [Imitation]", "Write it as {class: Imitation, dataset: "),
        (f"fit {TINY} --data.wrappers [TimeLimit]", "TimeLimit needs the argument max_episode_steps"),
        (f"fit {TINY} --model.hidden 4 4", "4 belongs to no option.*a list is written"),
        ("fit ppo-cartpole", "Write --preset ppo-cartpole"),
        ("test a.ckpt", "Write --ckpt_path a.ckpt"),
        ("fit --config missing.yaml", "missing.yaml: No such file"),
        ("test --ckpt_path missing.ckpt", "Cannot read the checkpoint missing.ckpt"),
    ],
)
def test_bad_input_is_one_line(words, message, capsys):
    with pytest.raises(SystemExit) as caught:
        cli(words)
    assert caught.value.code
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("INFO"))
    assert re.match(f"error: .*?{message}", line)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("fit --help", ["--data.total_frames", "--import"]),
        ("fit --model.help PPO", ["gae_lambda", "The discount"]),
    ],
)
def test_help(words, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    text = capsys.readouterr().out
    assert all(word in text for word in expected)


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
@pytest.mark.parametrize("path", sorted((ROOT / "examples/configs").glob("*.yaml")), ids=lambda p: p.stem)
def test_example_configs_update_their_weights(path, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    content = configs.read(str(path))
    cls, data = getattr(lightning_rl, content["model"]["class_path"]), content["data"]
    if path.stem in ("grpo-arithmetic", "bc-pusht", "qchunking-scene"):
        pytest.skip("It needs a model or data from elsewhere, and has a slow test of its own.")
    if path.stem == "grpo-tsp":
        pytest.skip("Its cycles are whole episodes, so it has a test of its own.")
    envs = data.get("num_envs", 1)
    cycle = envs * -(-64 // envs) if cls.on_policy else 8 * envs if envs < 8 else envs
    sizes = {"frames_per_cycle": cycle, "total_frames": 4 * cycle, "cycles_per_step": 1}
    sizes["batch_size"] = 32 if cls.on_policy else 96  # Whole sequences of 3 or 32 steps.
    sizes |= {"passes": 1} if cls.on_policy else {"learning_starts": cycle, "updates_per_frame": 4 / cycle}
    sizes |= {"frames_per_epoch": 4 * cycle, "val_episodes": 0, "test_episodes": 1, "eval_max_steps": 5}
    if "dataset" in data:
        sizes["dataset"] = recorded_pendulum()
    words = [f"--data.{name}={value}" for name, value in sizes.items()]
    try:
        cli("fit --trainer.logger false --config", path, "--model.compile=false", *words)
    except SystemExit:
        error = capsys.readouterr().err
        assert "extra" in error, error
        pytest.skip(error)
    assert "Test return" in capsys.readouterr().out
    saved = torch.load("checkpoints/last.ckpt")
    for optimizer in saved["optimizer_states"]:
        assert any(state["step"] > 0 for state in optimizer["state"].values())


def recorded_pendulum():
    minari = pytest.importorskip("minari")
    env, flags = gymnasium.make("Pendulum-v1"), np.zeros(40, bool)
    observations, actions = (
        [space.sample() for _ in range(41)] for space in (env.observation_space, env.action_space)
    )
    episode = minari.data_collector.EpisodeBuffer(
        0, None, None, np.array(observations), np.array(actions[:40]), np.ones(40), flags, flags
    )
    with warnings.catch_warnings():  # About the author and links that a published dataset would have.
        warnings.simplefilter("ignore")
        return minari.create_dataset_from_buffers("pendulum/random-v0", [episode], env).id


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_finishes_the_cycle_saves_and_exits_non_zero(number):
    words = f"fit {TINY} --data.total_frames 1e6 --model.epsilon 0.2 --trainer.accelerator cpu"
    with subprocess.Popen([sys.executable, "-m", "lightning_rl", *words.split()]) as process:
        while not LAST.exists() and process.poll() is None:
            time.sleep(0.02)
        with pytest.raises(SystemExit, match="1"):  # The running process has locked the file.
            cli("fit --ckpt_path", LAST)
        os.kill(process.pid, number)
        assert process.wait(60) == 128 + number
    frames = RLModule.load_from_checkpoint(LAST).frames + 100
    cli(f"fit --data.total_frames {frames} --ckpt_path", LAST)
    cli(f"{words} --data.total_frames {frames} --trainer.default_root_dir whole")
    assert weights() == weights("whole" / LAST)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.slow
@pytest.mark.parametrize("mode", kill_and_resume.MODES)
def test_a_few_kills(mode):
    assert kill_and_resume.main(mode, kills=3).total() == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_the_kills_detect_a_resume_that_is_not_exact(monkeypatch):
    monkeypatch.setitem(kill_and_resume.MODES, "inline", ["--data.save_buffer=false"])
    with pytest.raises(AssertionError, match="The weights differ"):
        kill_and_resume.main("inline", kills=1)


@pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/full and user ids")
@pytest.mark.filterwarnings("ignore:Experiment logs directory")
@pytest.mark.parametrize("fault", ["No space left", "Permission denied"])
def test_a_log_folder_that_cannot_be_written_is_one_line(fault, tmp_path, capsys):
    cli(f"fit {TINY}")  # Imports are done while every file may be read.
    user, logger = os.geteuid(), "{class_path: CSVLogger, init_args: {save_dir: ., name: own, version: 0}}"
    (folder := pathlib.Path("own/version_0")).mkdir(parents=True)
    if fault == "No space left":
        (folder / "hparams.yaml").symlink_to("/dev/full")
    else:
        folder.chmod(0o555)
        tmp_path.chmod(0o755)
        os.seteuid(user or 65534)
    try:
        with pytest.raises(SystemExit, match="2"):
            cli(f"fit {TINY} --trainer.logger", logger)
    finally:
        os.seteuid(user)
    assert re.fullmatch(
        r"error: .*(No space left|Permission denied|not creatable|writeable).*",
        capsys.readouterr().err.splitlines()[-1],
    )
