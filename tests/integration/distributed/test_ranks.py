"""Real gloo processes, on loopback only."""

import json
import os
import pathlib
import socket
import subprocess
import sys

import pytest
import torch

from lightning_rl import DQN, SAC
from tests.helpers import AGENTS, REPLAY, SMALL, fit, mostly_slow, rows
from tests.integration.distributed.job import QUICK

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs gloo and POSIX signals")
JOB = ["-m", "tests.integration.distributed.job"]


def start(*words, cwd=".", trainer=None, **variables):
    variables |= {"TRAINER": json.dumps(trainer)} if trainer else {}
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1"} | variables
    return subprocess.Popen(
        [sys.executable, *words], cwd=cwd, env=variables, stderr=subprocess.PIPE, text=True
    )


def finish(*processes, code=0, timeout=400):
    for process in processes:
        errors = process.communicate(timeout=timeout)[1]
        assert process.returncode == code if code is not None else process.returncode, errors[-4000:]
    return errors


def results(name, folder="."):
    return [json.loads(path.read_text()) for path in sorted(pathlib.Path(folder).glob(f"{name}.?.json"))]


def check_agreement(ranks, size):
    assert len(ranks) == size
    assert len({rank["weights"] for rank in ranks}) == 1
    assert len({stream for rank in ranks for stream in rank["streams"]}) == 2 * size
    assert all(rank["updates"] > 0 for rank in ranks)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def check_parent(name, size, folder="."):
    """The ranks of `one_agent` agree, and the process that started them has their result."""
    check_agreement(ranks := results(name, folder), size)
    assert json.loads(pathlib.Path(folder, name, "parent.json").read_text()) == [ranks[0]["weights"], 240]


def reader(folder):
    def both(name):
        first, second = results(name, folder)
        return [first, second]

    return both


@pytest.fixture(scope="module")
def quick_job(shared_folder):
    return reader(shared_folder("quick-ranks", lambda folder: finish(start(*JOB, "agents", cwd=folder))))


@pytest.fixture(scope="module")
def job(shared_folder):
    """One launch of two ranks serves every scenario that needs nothing else."""

    def launch(folder):
        fit(SAC(n_step=3, **SMALL), "Pendulum-v1", 120, **REPLAY)[1].save_checkpoint(folder / "single.ckpt")
        scenarios = ["other_agents", "variants", "cases", "hooks", "applied", "torchrl", "compiled"]
        finish(start(*JOB, *scenarios, cwd=folder), timeout=3000)

    return reader(shared_folder("ranks", launch))


@pytest.mark.parametrize("name", mostly_slow(AGENTS, QUICK))
def test_ranks_agree_on_different_data_and_resume_exactly(request, name):
    job = request.getfixturevalue("quick_job" if name in QUICK else "job")
    check_agreement(whole := job(f"{name}-whole"), 2)
    for before, after in zip(whole, job(f"{name}-resumed"), strict=True):
        assert (after["weights"], after["streams"]) == (before["weights"], before["streams"])
        assert after["frames"] == 288


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_compiled_ranks_agree(job, quick_job, name):
    check_agreement(compiled := job(f"{name}-compiled"), 2)
    losses = {key: value for key, value in quick_job(f"{name}-whole")[0].items() if key.endswith("/loss")}
    assert losses
    assert {key: compiled[0][key] for key in losses} == pytest.approx(losses, rel=0.02)


@pytest.mark.parametrize("name", ["batch-norm", "native"])
@pytest.mark.slow
def test_ranks_agree_with_batch_statistics_and_with_uneven_chunks(job, name):
    check_agreement(job(name), 2)


@pytest.mark.parametrize("name", ["ddp_find_unused_parameters_true", "auto", "workers"])
@pytest.mark.slow
def test_other_ways_to_run_give_the_same_weights(job, name):
    check_agreement(job(name), 2)
    assert job(name)[0]["weights"] == job("ddp")[0]["weights"]


@pytest.mark.slow
def test_hooks_see_averaged_gradients_and_their_edits_count_on_all_ranks(job):
    first, second = job("hooks")
    assert first == second
    edited, doubled, edited_half, doubled_half = map(torch.tensor, first["weights"])
    assert torch.allclose(edited, doubled, atol=1e-6)
    assert torch.allclose(edited_half, doubled_half, atol=1e-4)


@pytest.mark.slow
def test_the_side_group_needs_no_interface_on_one_node_and_has_the_strategys_timeout():
    finish(start(*JOB, "side_group"))
    assert results("group") == [[False, 77, False]] * 2


@pytest.mark.slow
def test_a_log_a_curriculum_other_envs_and_a_warm_start(job):
    check_agreement(logs := job("log"), 2)
    assert logs[0]["val/estimated_return"] == logs[1]["val/estimated_return"]
    check_agreement(whole := job("curriculum"), 2)
    assert [(rank["val/bbb/return"], rank["val/return"]) for rank in whole] == [(3, 2)] * 2
    assert whole[0]["weights"] == job("curriculum-resumed")[0]["weights"]
    assert len({rank["weights"] for rank in job("warm")}) == 1


@pytest.mark.slow
def test_one_rank_grows_to_two(job):
    check_agreement(job("grown"), 2)
    assert [rank["rows"] for rank in job("grown")] == [60 + 38] * 2


@pytest.mark.slow
def test_the_normaliser_is_merged(job):
    assert job("moments") == [[5, 25, 4]] * 2
    assert job("bounded") == [5 / 20] * 2


@pytest.mark.slow
def test_only_one_rank_finishes_episodes(job):
    assert [rank["train/return"] for rank in job("uneven")] == [7, 7]


@pytest.mark.slow
def test_test_episodes_count_once_each(job):
    assert [rank["test/return"] for rank in job("test")] == pytest.approx([(3 * 1 + 2 * 10) / 5] * 2)


@pytest.mark.slow
def test_ranks_stop_together(job):
    assert [rank["updates"] for rank in job("kl")] == [3, 3]
    assert [rank["frames"] for rank in job("stop")] == [40, 40]


@pytest.mark.slow
def test_two_ranks_equal_one_on_the_joined_batch(job):
    for together, joined, alone in (map(torch.tensor, rank) for rank in job("joined")):
        assert torch.allclose(together, joined, atol=1e-6)
        assert not torch.allclose(together, alone, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "size"), [("ddp_notebook", 2), ("ddp_spawn", 3), ("ddp", 4)])
def test_more_ranks_then_one(strategy, size):
    finish(start(*JOB, "one_agent", trainer={"strategy": strategy, "devices": size}))
    check_parent("one", size)
    with pytest.warns(UserWarning) as caught:
        data, _ = fit(SAC.load_from_checkpoint("one/end.ckpt"), "Pendulum-v1", 260, "one/end.ckpt", **REPLAY)
    assert any(f"{size} ranks x 2 envs" in str(warning.message) for warning in caught)
    assert len(rows(data)["observation"].unique(dim=0)) == 240 + 18


@pytest.mark.slow
def test_torchrls_losses_learn_on_two_ranks(job):
    for name in ("TorchRLSAC", "TorchRLPPO"):
        assert len({rank["weights"] for rank in job(name)}) == 1
        assert min(rank["test/return"] for rank in job(f"{name}-test")) > 0.7


@pytest.mark.slow
def test_two_torchrun_nodes():
    words = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    trainer = {"strategy": "ddp", "devices": 1, "num_nodes": 2}
    finish(*[start(*words, f"--node-rank={node}", *JOB, "one_agent", trainer=trainer) for node in (0, 1)])
    check_agreement(results("one"), 2)


@pytest.mark.slow
def test_slurms_variables():
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_JOB_NAME": "rl", "SLURM_LOCALID": "0"}
    job |= {"MASTER_PORT": free_port(), "trainer": {"strategy": "ddp", "devices": 1, "num_nodes": 2}}
    finish(*[start(*JOB, "one_agent", SLURM_PROCID=n, SLURM_NODEID=n, **job) for n in "01"])
    check_agreement(results("one"), 2)


@pytest.mark.slow
def test_sigterm_to_one_rank_saves_and_stops_all():
    assert "Stopped by SIGTERM" in finish(start(*JOB, "terminated"), code=None, timeout=120)
    assert DQN.load_from_checkpoint("last.ckpt").frames == 13 * 8
    assert len(torch.load("last.ckpt", weights_only=True)["lightning_rl"]["run"]["ranks"]) == 2


@pytest.mark.slow
def test_a_dead_rank_ends_the_job():
    finish(start(*JOB, "killed"), code=None, timeout=120)
    (updates,) = results("struck")
    assert updates > 0
    assert not results("never")
