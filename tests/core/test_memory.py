"""A size that cannot fit is refused at once, by name."""

import platform
import sys

import numpy as np
import psutil
import pytest
import torch

from lightning_rl import DQN, PPO, RLError
from lightning_rl.buffers.storage import Allocator
from lightning_rl.core.memory import free_memory
from tests.helpers import SMALL, fit, python
from tests.toys import Counter

VERSIONS = [
    ("0::/jobs/seven", "jobs", "memory.max", "max", "anon 300\nfile 600"),
    ("5:cpu:/\n4:memory:/jobs/seven\n0::/", "memory/jobs", "memory.limit_in_bytes", 2**63, "total_rss 300"),
]


@pytest.mark.parametrize(("groups", "folder", "name", "unlimited", "statistics"), VERSIONS, ids=["v2", "v1"])
def test_a_containers_limit(groups, folder, name, unlimited, statistics, tmp_path):
    jobs = f"sys/fs/cgroup/{folder}"
    files = {"proc/self/cgroup": groups, f"{jobs}/{name}": 1000, f"{jobs}/seven/{name}": unlimited}
    for path, text in (files | {f"{jobs}/memory.stat": statistics}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")
    assert (free_memory(1, tmp_path), free_memory(2, tmp_path)) == (700, 350)


def test_a_hosts_ranks_share_its_memory():
    half = int(free_memory() / 2)
    Allocator(torch.device("cpu")).check(half)
    with pytest.raises(RLError, match=r"buffer_size.*4 ranks"):
        Allocator(torch.device("cpu"), ranks=4).check(half)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address-space limit")
@pytest.mark.parametrize("options", [{}, {"buffer_dir": "replay"}, {"priority_alpha": 0.5}], ids=str)
def test_an_address_space_limit(options):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 10**9, before[1]))
    try:
        with pytest.raises(RLError, match=r"buffer_size: the replay buffer on \w+ needs 2\.4 GB"):
            fit(DQN(**SMALL), Counter, 10**8, buffer_size=10**8, **options)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


class Heavy(Counter):
    def __init__(self):
        super().__init__()
        self.world = np.ones(5 * 10**6)


@pytest.mark.parametrize(
    ("cls", "env", "frames", "options", "message"),
    [
        (PPO, "CartPole-v1", 1e9, {"num_envs": 10**7}, "num_envs=10,000,000 is too many separate envs"),
        (DQN, "CartPole-v1", 1e9, {"num_envs": 10**7}, "num_envs=10000000"),
        (
            PPO,
            "CartPole-v1",
            99,
            {"num_envs": 100, "vectorize": "native"},
            "num_envs=100 exceeds total_frames",
        ),
        (PPO, Heavy, 1e9, {"num_envs": 10**5}, r"num_envs: making 99,9\d\d more envs needs"),
        (PPO, Counter, 1e13, {"frames_per_cycle": 1e12}, "frames_per_cycle: a batch of"),
        (DQN, Counter, 1e3, {"batch_size": 1e12}, "batch_size: a batch of"),
        (DQN, Counter, 1e13, {"buffer_size": 1e13, "priority_alpha": 0.5}, "buffer_size: the replay"),
    ],
)
def test_a_size_beyond_any_machine(cls, env, frames, options, message):
    with pytest.raises(RLError, match=message):
        fit(cls(**SMALL), env, frames, **options)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc.")
def test_freed_blocks_are_reused_without_new_pages():
    script = """
import resource, numpy as np
from lightning_rl.core.memory import reuse_freed_blocks

def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(30):
        [np.ones(1 << 20, np.uint8) for _ in range(8)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

plain = faults()
reuse_freed_blocks()
assert faults() < plain / 10
"""
    python("-c", script)
