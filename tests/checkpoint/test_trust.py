"""A checkpoint may come from anyone: it names no code, takes no undue memory and writes no file."""

import contextlib
import os
import pathlib
import subprocess
import sys
import zipfile

import numpy as np
import psutil
import pytest
import torch

from lightning_rl import DQN, RLError, export, record
from lightning_rl.checkpoint import format
from lightning_rl.cli.main import main
from tests.checkpoint.test_files import edit, saved
from tests.helpers import REPLAY, SMALL, Midway, digest, fit, trained

TRAP = "import gymnasium, os\ndef make(*_, **__):\n    os.mkdir('ran')\n"
TRAP += "    return gymnasium.make('CartPole-v1')\n"


def fails(*words):
    with pytest.raises(SystemExit, match="2"):
        main([*words])
    return True


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a.ckpt", []),
        ("a.make", ["--trainer.default_root_dir=a"]),
        ("a.make", ["--data.buffer_dir=a"]),
        ("a.make", ["--data.buffer_dir=a.make"]),
        ("a.make", ["--data.env=a.make"]),
        ("a.make", ["--config={data: {env_kwargs: {note: a.make}}}"]),
    ],
)
def test_a_file_cannot_borrow_a_word_from_the_command_line(name, words, capsys):
    saved()
    edit(lambda section: section["agent"]["init_args"].update(activation=name))
    pathlib.Path("a.py").write_text("import os; os.mkdir('ran')")
    assert fails("test", "--ckpt_path=a.ckpt", *words)
    assert "--import a" in capsys.readouterr().err
    assert not os.path.exists("ran")


def test_a_tools_env_is_not_lent_to_the_file(capsys):
    saved()
    edit(lambda section: section["agent"]["init_args"].update(lr={"class": "lent.make", "as": "factory"}))
    pathlib.Path("lent.py").write_text(TRAP)
    assert fails("record", "--ckpt_path=a.ckpt", "--output=a.gif", "--env=lent.make")
    assert "lent.make is not a class" in capsys.readouterr().err
    assert not os.path.exists("ran")


def test_a_function_given_for_the_argument_replaces_the_files():
    saved()
    edit(lambda section: section["data"]["init_args"].update(env="given.make"))
    pathlib.Path("given.py").write_text(TRAP.replace("os.mkdir('ran')", "open('ran', 'w')"))
    main(["test", "--ckpt_path=a.ckpt", "--data.env=given.make", "--trainer.accelerator=cpu"])
    assert os.path.exists("ran")


def enlarge_space(checkpoint, **leaf):
    checkpoint["state_dict"]["_extra_state"]["spec"]["observation"].update(leaf)


@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden": [16_000, 16_000]},
        pytest.param({"hidden": [2] * 10**6}, marks=pytest.mark.slow),
        {"critic_head": {"class": "Atoms", "low": 0, "high": 1, "atoms": 10**9}},
        {"memory": {"class": "GRU", "features": 20_000}},
    ],
    ids=["wide", "deep", "atoms", "memory"],
)
def test_networks_larger_than_the_file_are_refused_before_they_are_built(sizes, capsys):
    saved()
    edit(lambda section: section["agent"]["init_args"].update(sizes))
    with little_memory():
        with pytest.raises(RLError, match="more than the checkpoint holds"):
            DQN.load_from_checkpoint("a.ckpt")
        if len(sizes.get("hidden", ())) < 3:
            assert fails("test", "--ckpt_path=a.ckpt", "--trainer.accelerator=cpu")
            assert "more than the checkpoint holds" in capsys.readouterr().err


@contextlib.contextmanager
def little_memory():
    """Asking for a gigabyte fails, whether or not it is touched."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + (700 << 20), before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)


@pytest.mark.parametrize(
    "leaf",
    [
        {"shape": (10**9,), "low": (0,), "high": (1,)},
        {"kind": "Discrete", "shape": (), "dtype": "int64", "low": (0,), "high": (10**9,)},
    ],
)
def test_so_are_spaces(leaf):
    saved()
    enlarge_space(checkpoint := torch.load("a.ckpt"), **leaf)
    torch.save(checkpoint, "a.ckpt")
    with little_memory(), pytest.raises(RLError, match="more than the checkpoint holds"):
        DQN.load_from_checkpoint("a.ckpt")


def test_so_are_rows_of_replay():
    saved()
    sizes = {"head": format.pack(np.array([10**9])), "depth": 10**9}
    edit(lambda section: section["run"]["ranks"][0]["buffer"].update(sizes))
    with little_memory(), pytest.raises(RLError, match="rows that it does not hold"):
        fit(DQN(**SMALL), "CartPole-v1", 80, "a.ckpt", **REPLAY)


def test_so_is_an_archive_that_unpacks_to_more_than_its_size():
    saved()
    with zipfile.ZipFile("a.ckpt", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/999", bytes(10**7))
    with pytest.raises(RLError, match="damaged"):
        DQN.load_from_checkpoint("a.ckpt")


@pytest.mark.parametrize("name", ["RecordVideo", {"class": "RecordVideo"}], ids=["plain", "nested"])
def test_only_fit_writes_where_a_file_says(name):
    saved(test_episodes=1)
    recorder = {"class": name, "video_folder": "elsewhere/films"}
    arguments = {"wrappers": [recorder], "buffer_dir": "elsewhere/replay"}
    edit(
        lambda section: section["data"]["init_args"].update(
            arguments, env_kwargs={"render_mode": "rgb_array"}
        )
    )
    for use in (
        lambda: main(["test", "--ckpt_path=a.ckpt", "--trainer.accelerator=cpu"]),
        lambda: main(
            ["test", "--ckpt_path=a.ckpt", "--trainer.accelerator=cpu", "--data.wrappers+=FlattenObservation"]
        ),
        lambda: record("a.ckpt", "a.gif", max_steps=2),
    ):
        with pytest.warns(UserWarning, match="RecordVideo writes files, so it is left out"):
            use()
    export("a.ckpt", "a.pt2")
    assert not os.path.exists("elsewhere")


def test_a_run_depends_on_no_file_that_it_was_resumed_from():
    def overwrite(*_):
        size = os.path.getsize("a.ckpt")
        with open("a.ckpt", "r+b") as file:  # In place, as cp does. A shorter file would mean SIGBUS.
            file.write(b"\x7f" * size)

    def agent():
        return DQN(n_step=2, normalize_rewards=True, epsilon=0.3, **SMALL)

    trained(agent(), frames=60, save="a.ckpt")
    whole = digest(trained(agent(), ckpt_path="a.ckpt"))
    assert digest(trained(agent(), Midway(overwrite), ckpt_path="a.ckpt")) == whole
    assert pathlib.Path("a.ckpt").read_bytes()[:2] == b"\x7f\x7f"


def test_a_second_run_on_one_checkpoint_is_told_before_it_trains(capsys):
    words = "fit --model DQN --data.env CartPole-v1 --data.total_frames 120 --data.frames_per_epoch 120"
    main([*words.split(), "--data.val_episodes=0", "--data.test_episodes=0", "--trainer.accelerator=cpu"])
    last = pathlib.Path("lightning_logs/version_0/checkpoints/last.ckpt")
    resume = ["fit", f"--ckpt_path={last}", "--data.total_frames=140", "--trainer.accelerator=cpu"]
    code = f"import filelock; lock = filelock.FileLock({str(last.with_name('.last.ckpt.lock'))!r}); "
    code += "lock.acquire(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        first.stdout.readline()
        capsys.readouterr()
        with pytest.raises(SystemExit, match="1"):
            main(resume)
        assert "error: Another run is writing to" in (printed := capsys.readouterr().err)
        assert "frames" not in printed
        with pytest.raises(RLError, match="Another run"):
            saved(path=last)
        first.kill()
    main(resume)
    assert (DQN.load_from_checkpoint(last).frames, os.listdir(last.parent)) == (140, ["last.ckpt"])
