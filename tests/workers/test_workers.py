import multiprocessing
import os
import pathlib
import shutil
import subprocess
import sys
import time

import gymnasium as gym
import lightning as L
import psutil
import pytest
import threadpoolctl
import torch
from gymnasium.vector import VectorWrapper

from lightning_rl import DQN, PPO, SAC, TD3, RLError, Role, Roles
from lightning_rl.workers.shared import SharedArrays
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, digest, fit, mostly_slow, rows
from tests.internals import engine_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads affinity or /dev/shm")
MODES = pytest.mark.parametrize("asynchronous", mostly_slow([False, True], [False]))


@pytest.fixture(autouse=True)
def no_child_is_left():
    yield
    assert not multiprocessing.active_children()


def add_one(chunk):
    chunk["next", "reward"] += 1
    return chunk


@pytest.mark.parametrize(
    "route",
    [
        {"learning_starts": 0},
        {"learning_starts": 98},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"asynchronous": True}, marks=pytest.mark.slow),
        {"env": lambda: VectorWrapper(gym.vector.SyncVectorEnv([toys.Counter] * 2))},
    ],
    ids=["inline", "warm-up", "workers", "asynchronous", "vector"],
)
def test_the_postproc_runs_once_for_each_row(route):
    options = {"env": toys.Counter, "num_envs": 2, "postproc": [add_one]} | REPLAY | route
    data, trainer = fit(DQN(**SMALL), frames=100, **options)
    assert rows(data)["next", "reward"].flatten().tolist() == [2] * 100
    assert trainer.callback_metrics["train/return"] == 3


def test_workers_give_the_inline_data_and_weights_and_resume_exactly():
    def run(workers, ckpt_path=None, steps=-1):
        agent, gravity = SAC(**SMALL), 3.0
        sizes = REPLAY | {"num_envs": 3, "frames_per_cycle": 6, "workers": workers}
        data, trainer = fit(
            agent, lambda: gym.make("Pendulum-v1", g=gravity), 150, ckpt_path, {"max_steps": steps}, **sizes
        )
        trainer.save_checkpoint("a.ckpt")
        return digest(agent), rows(data)["next", "observation"].tolist()

    inline = run(0)
    run(2, steps=13)
    assert run(1, "a.ckpt") == inline


@pytest.mark.slow
def test_asynchronous_runs_keep_their_ratio_and_lag_and_resume_exactly():
    class Saver(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 17:
                trainer.save_checkpoint("a.ckpt")

    def run(ckpt_path=None, **trainer):
        agent = SAC(normalize_observations=True, n_step=2, **SMALL)
        sizes = REPLAY | {"num_envs": 2, "workers": 2, "asynchronous": True, "max_lag": 3}
        trainer["enable_checkpointing"] = False
        data, _ = fit(agent, "Pendulum-v1", 160, ckpt_path, trainer, **sizes)
        stored = rows(data)["observation"]
        assert (data.frames, len(stored.unique(dim=0)), engine_of(agent).updates) == (160, 158, 60)
        return digest(agent)

    assert run(callbacks=[Saver()]) == run("a.ckpt")
    run_state = torch.load("a.ckpt", weights_only=True)["lightning_rl"]["run"]
    assert len(run_state["ranks"][0]["source"]["state"]["chunks"]) == 3


@pytest.mark.slow
def test_asynchronous_workers_act_with_the_policy_of_max_lag_cycles_ago():
    class Stamp(L.Callback):
        def on_train_batch_start(self, trainer, agent, *_):
            # The action is to be the cycle's number over 100, through the normaliser.
            agent.policy.normalizer.moments[0].shift.fill_(-trainer.global_step / 100)
            agent.policy.normalizer.moments[0].scale.fill_(1)

    def identity(inputs, outputs):
        layer = torch.nn.Linear(inputs, outputs)
        layer.weight.data.fill_(1)
        layer.bias.data.zero_()
        return layer

    agent = TD3(network=identity, lr=0, exploration_noise=0, normalize_observations=True)
    trainer = {"callbacks": [Stamp()], "enable_checkpointing": False}
    sizes = {"learning_starts": 0, "asynchronous": True, "max_lag": 2, "batch_size": 2, "frames_per_log": 7}
    data, trainer = fit(agent, lambda: toys.Counter(1, continuous=True), 10, None, trainer, **sizes)
    assert (100 * rows(data)["action"].atanh()).round().flatten().tolist() == [0, 0, 0, 1, 2, 3, 4, 5, 6, 7]
    logged = {"time/collect", "time/update", "time/learner_wait", "time/collector_wait", "train/policy_lag"}
    assert logged < trainer.callback_metrics.keys()
    assert trainer.callback_metrics["train/updates_per_frame"] == 1


def faulty(fault, asynchronous, once=None, **options):
    sizes = REPLAY | {"workers": 1, "asynchronous": asynchronous, "worker_timeout": 2}
    return fit(DQN(**SMALL), lambda: toys.Faulty(fault, once), 60, **sizes | options)[0]


@MODES
def test_an_envs_exception_arrives_with_its_traceback(asynchronous):
    with pytest.raises(RuntimeError, match=r'(?s)Worker 0.*toys.py", line \d+, in step.*gearbox broke'):
        faulty("raise", asynchronous)


@pytest.mark.parametrize(
    ("fault", "asynchronous", "message"),
    [("die", False, "died with exit code"), ("hang", True, "did not answer within worker_timeout=2")],
)
@pytest.mark.slow
def test_a_lost_worker_stops_the_run_with_its_name(fault, asynchronous, message):
    with pytest.raises(RLError, match=rf"Worker 0 \(envs 0 to 0\) {message}"):
        faulty(fault, asynchronous)


@pytest.mark.parametrize(
    ("fault", "asynchronous", "cycle"),
    mostly_slow([("hang", False, 3), ("die", False, 4), ("die", True, 4)], [("die", False, 4)]),
)
def test_a_lost_worker_is_replaced_and_its_episode_truncated(fault, asynchronous, cycle, tmp_path):
    with pytest.warns(UserWarning, match="Worker 0.*is replaced"):
        data = faulty(fault, asynchronous, tmp_path / "once", worker_restarts=1, frames_per_cycle=cycle)
    stored = rows(data)
    assert stored["observation"].flatten().tolist() == [0, 1, 2, 3, *range(56)]
    assert stored["next", "truncated"].flatten().nonzero().tolist() == [[3]]


@linux
@pytest.mark.slow
def test_an_env_in_a_worker_prints_and_stops_its_own_processes(capfd):
    fit(DQN(**SMALL), toys.WithHelpers, 60, workers=1, **REPLAY)
    assert capfd.readouterr().out.count("step") == pathlib.Path("log").read_text().count("step") == 60
    assert pathlib.Path("codes").read_text() == "-15 -15"


@linux
@pytest.mark.slow
def test_a_dead_worker_is_detected_although_its_env_has_forked(capfd):
    with pytest.raises(RLError, match="died with exit code -9"):
        fit(DQN(**SMALL), toys.WithHelpers, 200, workers=1, worker_timeout=30, env_kwargs={"die": True})
    for pid in pathlib.Path("pids").read_text().split():
        psutil.Process(int(pid)).kill()  # It raises if they had ended first.
    assert capfd.readouterr().out.count("step") == 5


@linux
@pytest.mark.slow
def test_nothing_outlives_a_killed_parent():
    before = set(os.listdir("/dev/shm"))
    code = """if __name__ == "__main__":
        from tests import toys, helpers
        helpers.fit(helpers.DQN(), lambda: toys.Faulty("hang", "hung"), 1e6, workers=2, num_envs=2)"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        while not pathlib.Path("hung").exists() and parent.poll() is None:
            time.sleep(0.05)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(children) >= 2
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    assert not {name for name in set(os.listdir("/dev/shm")) - before if "pym" in name or "psm" in name}


@linux
def test_too_little_shared_memory_is_reported_before_any_is_taken():
    too_many = shutil.disk_usage("/dev/shm").total + 1
    with pytest.raises(RLError, match=r"MB of shared memory, but /dev/shm has"):
        SharedArrays({"observation": ((too_many,), torch.uint8)})


class Reporting(toys.Counter):
    def step(self, action):
        blas = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        cpus = sum(1 << cpu for cpu in os.sched_getaffinity(0) if cpu < 20)
        info = {"torch": torch.get_num_threads(), "blas": blas, "cpus": cpus, "nice": os.nice(0)}
        return *super().step(action)[:4], info


def reported(workers, roles, seen=None):
    class Learner(L.Callback):
        def on_train_batch_end(self, *_):
            seen.update(cpus=os.sched_getaffinity(0), threads=torch.get_num_threads())

    keys = ["torch", "blas", "cpus", "nice"]
    trainer = {"callbacks": [] if seen is None else [Learner()], "enable_checkpointing": False}
    options = ROLLOUT | {"num_envs": 4, "workers": workers, "roles": roles, "info_keys": keys}
    sample = fit(PPO(**SMALL), Reporting, 32, None, trainer, **options)[0].buffer.sample(200)
    return {key: set(sample["next", "info", key].flatten().tolist()) for key in keys}


@linux
@pytest.mark.slow
def test_by_default_four_workers_have_one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    found = reported(4, Roles())
    assert found["torch"] == found["blas"] == {1}
    assert os.environ["OMP_NUM_THREADS"] == "2"


@linux
@pytest.mark.slow
def test_roles_reach_the_processes_and_the_caller_is_restored():
    mask, seen = os.sched_getaffinity(0), {}
    torch.set_num_threads(2)
    try:
        found = reported(1, Roles(Role([max(mask)], 1), Role([min(mask)], nice=15)), seen)
        assert (os.sched_getaffinity(0), torch.get_num_threads()) == (mask, 2)
    finally:
        torch.set_num_threads(1)
    assert (found["cpus"], found["nice"]) == ({1 << min(mask)}, {15})
    assert seen == {"cpus": {max(mask)}, "threads": 1}
