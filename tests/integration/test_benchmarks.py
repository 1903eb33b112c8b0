"""The speed benchmark runs each library that the `dev` extra installs. No speed is judged here."""

import subprocess
import sys

import pytest

from tests.conftest import ROOT

SPEED = ROOT / "benchmarks" / "speed.py"
RUNNERS = ["sb3", "torchrl", "eager"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark pins a core.")
@pytest.mark.parametrize("workload", ["ppo-cartpole", "dqn-cartpole", "sac-pendulum", "td3-halfcheetah"])
def test_each_library_gets_its_row(workload):
    options = ["--rounds=1", "--seconds=0.1", "--workloads", workload, "--runners", *RUNNERS]
    done = subprocess.run([sys.executable, SPEED, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith(f"| {workload} ")]
    assert [row[1] for row in rows] == RUNNERS
