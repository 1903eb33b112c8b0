"""What the tools leave when they cannot write, and when another's files are in the way."""

import contextlib
import io
import os
import pathlib
import subprocess
import sys

import pytest

from lightning_rl import DQN, RLError, VideoRecorder, collect_dataset, convert, export, record, report
from lightning_rl.cli.main import main
from tests.helpers import REPLAY, SMALL, fit


@pytest.fixture(autouse=True)
def inputs(scratch_folder, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.path.abspath("datasets"))
    fit(DQN(**SMALL), "CartPole-v1", 44, **REPLAY)[1].save_checkpoint("a.ckpt")
    pathlib.Path("run").mkdir()
    pathlib.Path("run/metrics.csv").write_text("step,val/return,time/elapsed\n1,2,3\n")


@contextlib.contextmanager
def little_room():
    """No file can grow beyond 500 bytes, in this process or in one that it starts."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # Pytest would put progress bars in a file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def files():
    return {path: path.read_bytes() for path in pathlib.Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "write",
    [
        lambda: export("a.ckpt", "policy.pt2"),
        lambda: record("a.ckpt", "film.mp4", max_steps=2),
        lambda: record("a.ckpt", "film.gif", max_steps=2),
        lambda: report("run"),
    ],
    ids=["export", "mp4", "gif", "report"],
)
@pytest.mark.usefixtures("capsys")  # Progress bars then go to memory, and not to a file.
def test_a_full_disk_leaves_the_old_files(write):
    write()
    before = files()
    with pytest.raises(RLError, match=r"^[^\n]*(Cannot write|disk full)[^\n]*$"), little_room():
        write()
    assert files() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32" or sys.version_info < (3, 11), reason="needs Minari and resource")
def test_a_full_disk_leaves_no_part_of_a_dataset():
    code = """
import resource, minari
from lightning_rl import collect_dataset
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
collect_dataset("a.ckpt", "poles-v0", episodes=20)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert done.returncode and "File too large" in done.stderr  # HDF5 may take the process with it.
    assert pytest.importorskip("minari").list_local_datasets() == {}
    assert collect_dataset("a.ckpt", "poles-v0", episodes=2).total_episodes == 2


@pytest.mark.parametrize(
    "words", ["export --output out.onnx", "export --output out", "record --output out.gif"]
)
def test_a_folder_in_the_way_gets_one_line(words, capsys):
    pathlib.Path(words.split()[-1]).mkdir()
    capsys.readouterr()
    with pytest.raises(SystemExit):
        main([*words.split(), "--ckpt_path", "a.ckpt"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "is a folder" in line


@pytest.mark.parametrize("name", ["table.md", "curves.png"])
def test_a_report_replaces_only_a_report(name):
    pathlib.Path(name).write_text("mine")
    with pytest.raises(RLError, match="is no report's"):
        report("run", ".")
    assert pathlib.Path(name).read_text() == "mine"


def test_a_url_does_not_become_a_local_folder():
    filming = {"default_root_dir": "memory://runs", "callbacks": [VideoRecorder("gif")]}
    for write in (
        lambda: export("a.ckpt", "memory://policy.pt2"),
        lambda: record("a.ckpt", "memory://film.gif"),
        lambda: report("run", "memory://report"),
        lambda: convert("ppo.yml", "memory://c.yaml"),
        lambda: collect_dataset("a.ckpt", "memory://log", format="lerobot"),
        lambda: fit(DQN(**SMALL), "CartPole-v1", 44, None, filming, **REPLAY),
    ):
        with pytest.raises(RLError, match="must be a local path"):
            write()


def test_a_negative_seed_is_refused_by_name():
    for tool, output in ((record, "film.gif"), (collect_dataset, "pole-v0")):
        with pytest.raises(RLError, match="seed must be a whole number"):
            tool("a.ckpt", output, seed=-1)
