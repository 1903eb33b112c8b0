import dataclasses
import math
import os

import pytest
import torch

from lightning_rl import RLError, Role, Roles
from lightning_rl.workers.cpus import Machine, cgroup_quota, cpus_near, plan


def machine(cpus=range(8), near=None, quota=math.inf, can_pin=True):
    return Machine(tuple(cpus), tuple(near or cpus), quota, can_pin)


def planned(machines, rank=0, workers=0, asynchronous=False, small=False, **wanted):
    roles = plan(Roles(**wanted), machines, rank, workers, asynchronous=asynchronous, small=small)
    return [(role.cpus, role.threads) for role in (roles.learner, roles.collector)]


def test_alone_nothing_is_pinned_and_small_networks_take_one_thread():
    assert planned([machine()])[0] == (None, 8)
    assert planned([machine()], small=True)[0] == (None, 1)


def test_ranks_divide_the_cpus_and_then_roles_do():
    assert planned([machine()] * 2, 1, workers=3) == [([4, 5, 6, 7], 4), ([4, 5, 6, 7], 1)]
    assert planned([machine()] * 2, 1, workers=3, asynchronous=True) == [([4], 1), ([5, 6, 7], 1)]
    assert planned([machine([0])], workers=3, asynchronous=True) == [(None, 1), (None, 1)]


def test_ranks_prefer_their_gpus_node_and_keep_a_launchers_binding():
    nodes = [machine(near=range(4)), machine(near=range(4, 8)), machine(near=range(4, 8))]
    assert [planned(nodes, rank)[0][0] for rank in range(3)] == [[0, 1, 2, 3], [4, 5], [6, 7]]
    assert planned([machine(range(4)), machine(range(4, 8))], 1)[0] == (None, 4)


def test_a_quota_limits_threads():
    assert planned([machine(quota=4.5)] * 2)[0] == ([0, 1, 2, 3], 2)


def test_an_explicit_role_pushes_the_other_aside():
    both = planned([machine(range(4))], workers=1, asynchronous=True, learner=Role([1, 3]))
    assert both == [([1, 3], 2), ([0, 2], 1)]


def test_without_an_affinity_call_thread_budgets_remain():
    assert planned([machine(can_pin=False)] * 2) == [(None, 4), (None, 1)]


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"collector": Role([9])}, "roles.collector.cpus: CPU 9"),
        ({"learner": Role([0], threads=2)}, "roles.learner.threads is 2"),
        ({"learner": Role(nice=40)}, "roles.learner.nice"),
    ],
)
def test_a_request_that_cannot_be_met(wanted, message):
    with pytest.raises(RLError, match=message):
        planned([machine()], **wanted)


def test_reading_linuxs_files(tmp_path):
    assert (cgroup_quota(tmp_path), cpus_near("0000:3b:00.0", tmp_path)) == (math.inf, [])
    files = {
        "proc/self/cgroup": "0::/jobs/seven",
        "sys/fs/cgroup/jobs/cpu.max": "250000 100000",
        "sys/fs/cgroup/jobs/seven/cpu.max": "max 100000",
        "sys/bus/pci/devices/0000:3b:00.0/local_cpulist": "0-2,8",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroup_quota(tmp_path), cpus_near("0000:3b:00.0", tmp_path)) == (2.5, [0, 1, 2, 8])


@pytest.mark.parametrize(
    ("variables", "wanted", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, Role(), (1, 1)),
        ({"OMP_NUM_THREADS": "3,2", "MKL_NUM_THREADS": "4"}, Role(), (3, 3)),
        ({"OMP_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": "2"}, Role(), (8, 2)),
        ({"OMP_NUM_THREADS": "64"}, Role(), (8, 8)),
        ({"OMP_NUM_THREADS": "1"}, Role(threads=4), (4, 4)),
    ],
)
def test_the_users_limit_on_threads_holds(variables, wanted, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    eight = tuple(range(8))
    found = dataclasses.replace(Machine.inspect(torch.device("cpu")), allowed=eight, near=eight, quota=8)
    learner = plan(Roles(wanted), [found], 0, 0, asynchronous=False, small=False).learner
    assert (learner.threads, learner.blas_threads) == expected
