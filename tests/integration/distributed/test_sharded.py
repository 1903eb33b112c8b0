"""FSDP2 on real gloo ranks, on loopback only. `sharded.py` has the cases that run on them."""

import json
import os
import pathlib
import pickle
import shutil
import signal
import sys
import time

import pytest
import torch

from lightning_rl import SAC, RLModule, export
from lightning_rl.checkpoint import io, limits
from lightning_rl.errors import CheckpointError
from tests.helpers import REPLAY, assert_same, data_for, fit, mostly_slow, python, tiny, trainer
from tests.integration.distributed.sharded import CASES
from tests.integration.distributed.test_ranks import finish, start

needs_gloo = pytest.mark.skipif(sys.platform == "win32", reason="needs gloo and POSIX signals")
pytestmark = [
    needs_gloo,
    pytest.mark.filterwarnings("ignore:Be aware"),  # The files name the callback that saved them.
]
JOB = ["-m", "tests.integration.distributed.sharded"]
QUICK = ["PPO", "resume"]
SLOW = [case for case in CASES if case not in (*QUICK, "takes_over")]


def check(folder, case, ranks=2):
    for rank in range(ranks):
        assert (outcome := pathlib.Path(folder, case, f"{rank}.txt").read_text()) == "passed", outcome


def launched(shared_folder, name, cases):
    return shared_folder(name, lambda folder: finish(start(*JOB, *cases, cwd=folder), timeout=3000))


@pytest.mark.parametrize("case", mostly_slow([*QUICK, *SLOW], QUICK))
def test_on_two_ranks(case, shared_folder):
    name, cases = ("quick-shards", QUICK) if case in QUICK else ("shards", SLOW)
    check(launched(shared_folder, name, cases), case)


@pytest.fixture
def saved(shared_folder):
    """Has step=16.ckpt and end.ckpt of two sharded ranks, and the weights that those had at the end."""
    shutil.copytree(launched(shared_folder, "quick-shards", QUICK) / "resume", ".", dirs_exist_ok=True)
    return pathlib.Path("end.ckpt")


def resumed_on_one_device(path, frames):
    agent, env, sizes = tiny("SAC", normalize_observations=True, normalize_rewards=True)
    with pytest.warns(UserWarning, match="The checkpoint is of 2 ranks"):
        return fit(agent, env, frames, path, num_envs=2, **sizes)


def test_the_folder_serves_on_one_cpu_without_a_process_group(saved):
    agent = RLModule.load_from_checkpoint(saved)
    assert_same(agent, torch.load("weights.pt"))
    assert_same(SAC(init_from=saved).build_networks(data_for("Pendulum-v1", 8)).policy, agent.policy)
    data = data_for("Pendulum-v1", 8, test_episodes=1)
    fresh = SAC(**agent.arguments)
    assert trainer().test(fresh, data, saved, verbose=False) == trainer().test(agent, data, verbose=False)
    assert list(export(saved, "policy.pt2"))
    assert not torch.distributed.is_initialized()


def test_one_device_resumes_it_and_saves_in_its_place(saved):
    data, fitted = resumed_on_one_device("step=16.ckpt", 160)
    assert (data.frames, len(data.buffer)) == (160, 160)
    fitted.save_checkpoint(saved)
    assert os.listdir(saved) == ["checkpoint.pt"]
    assert_same(SAC.load_from_checkpoint(saved), fitted.lightning_module)


def test_the_limit_on_what_may_be_built_counts_the_shards(saved):
    held = sum(file.stat().st_size for file in saved.rglob("*") if file.is_file())
    assert limits.size_limit(saved) == 4 * held + (128 << 20)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_file_of_the_folder_can_run_code(saved):
    next(saved.glob("*/.metadata")).write_bytes(pickle.dumps(Trap()))
    assert_same(SAC.load_from_checkpoint(saved), torch.load("weights.pt"))
    torch.save(Trap(), "trap.pt")
    index = torch.load(saved / "checkpoint.pt")
    record = next(v for v in index["state_dict"].values() if isinstance(v, dict) and "__shards__" in v)
    offsets, sizes, file, *_ = record["__shards__"][0]
    shutil.copy("trap.pt", saved / f"{file}.trap")
    for name, words in ((f"{file}.trap", "is damaged"), ("../trap.pt", "trap.pt is missing")):
        record["__shards__"][0] = (offsets, sizes, name, 0, os.path.getsize("trap.pt"))
        torch.save(index, saved / "checkpoint.pt")
        with pytest.raises(CheckpointError, match=words):
            SAC.load_from_checkpoint(saved)
    assert not os.path.exists("ran")


@pytest.mark.parametrize("damage", [os.remove, lambda file: os.truncate(file, 2000)])
def test_a_damaged_shard_is_named(saved, damage):
    damage(file := next(saved.glob("*/__1_0.distcp")))
    with pytest.raises(CheckpointError, match=f"{file.name} is missing or cut short"):
        io.read(saved)


def test_a_size_that_the_files_do_not_hold_is_refused_before_it_is_allocated(saved):
    index = torch.load(saved / "checkpoint.pt")
    record = next(v for v in index["state_dict"].values() if isinstance(v, dict) and "__shards__" in v)
    record["shape"], record["__shards__"] = [10**12], [([0], [10**12], *record["__shards__"][0][2:])]
    torch.save(index, saved / "checkpoint.pt")
    with pytest.raises(CheckpointError, match="its files do not hold all of state_dict"):
        io.read(saved)


SAVES_AGAIN = """
import resource, signal, sys
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_rl import SAC
from lightning_rl.errors import CheckpointError
from tests.helpers import REPLAY, fit
options = {"strategy": ModelParallelStrategy(), "devices": 1}
_, trainer = fit(SAC(hidden=[4]), "Pendulum-v1", 6000, None, options, **REPLAY | {"learning_starts": 5996})
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
trainer.save_checkpoint("end.ckpt")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "handler"), [(5000, "SIG_DFL"), (200_000, "SIG_DFL"), (5000, "SIG_IGN")])
def test_a_kill_or_a_full_disk_while_saving_leaves_the_old_checkpoint(saved, limit, handler):
    errors = finish(process := start("-c", SAVES_AGAIN, str(limit), handler), code=None)
    if handler == "SIG_DFL":  # It died in the shards or, with the higher limit, in the index.
        assert process.returncode == -signal.SIGXFSZ
        assert (saved / "checkpoint.pt.partial").exists() == (limit > 5000)
    else:
        assert "CheckpointError: Cannot write the checkpoint" in errors
    assert_same(SAC.load_from_checkpoint(saved), torch.load("weights.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 4])
def test_other_numbers_of_ranks_take_over_a_folder_or_a_file(saved, ranks):
    resumed_on_one_device("step=16.ckpt", 160)[1].save_checkpoint("single.ckpt")
    paths = os.pathsep.join(map(os.path.abspath, ("step=16.ckpt", "single.ckpt")))
    cases = ["takes_over", "tensor_parallel", "SAC"] if ranks == 4 else ["takes_over"]
    place = json.dumps({"accelerator": "cpu", "devices": ranks})
    finish(start(*JOB, *cases, PLACE=place, CHECKPOINTS=paths), timeout=1500)
    for case in cases:
        check(".", case, ranks)


@pytest.mark.slow
def test_the_command_shards_by_one_flag_and_says_how_to_go_on():
    sizes = [f"--data.{name}={value}" for name, value in (REPLAY | {"frames_per_epoch": 80}).items()]
    words = [
        "-m",
        "lightning_rl",
        "fit",
        "--model=DQN",
        "--model.hidden=[8]",
        "--data.env=CartPole-v1",
        *sizes,
    ]
    words += ["--data.total_frames=480", "--data.seed=0", "--data.val_episodes=2", "--data.test_episodes=2"]
    words += ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.strategy=fsdp2"]
    finish(start(*words, "--trainer.default_root_dir=whole"))
    process = start(*words)
    while not os.path.exists("lightning_logs/version_0/checkpoints/last.ckpt") and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    command = finish(process, code=143).partition("The command is: lightning-rl ")[2].splitlines()[0]
    assert "--trainer.strategy=fsdp2" in command
    assert "Test return" in python("-m", "lightning_rl", *command.split(), "--trainer.accelerator=cpu").stdout
    ends = (f"{root}/lightning_logs/version_0/checkpoints/last.ckpt" for root in (".", "whole"))
    assert_same(*map(RLModule.load_from_checkpoint, ends))


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["PPO", "SAC", "mixed", "microbatches", "hooks", "resume", "whole_run"])
def test_on_the_gpus(case):
    ranks = min(torch.cuda.device_count(), 2)
    place = json.dumps({"accelerator": "cuda", "devices": ranks})
    finish(start(*JOB, case, PLACE=place, NCCL_SOCKET_IFNAME="lo"))
    check(".", case, ranks)
