"""Runs on an accelerator that has the placement rules of CUDA or of MPS, and none of their kernels."""

import json
import os
import pathlib

import pytest
import torch

from tests.helpers import AGENTS, mostly_slow, python
from tests.integration.test_matrix import ROWS

needs_stand_in = pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in needs torch 2.13")
pytestmark = needs_stand_in
either_rules = pytest.mark.parametrize("rules", ["cuda", "mps"])


def check_all(rules, *cases):
    # Workers import the main file, so it is kept free of Lightning.
    code = "import sys, tests.integration.devices.job as job; job.main(*sys.argv[1:])"
    pathlib.Path("main.py").write_text(f"if __name__ == '__main__':\n    {code}\n")
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1"}
    printed = python("main.py", rules, *cases, env=variables, timeout=2400).stdout
    assert {line for line in printed.splitlines() if "passed" in line} == {f"passed {c}" for c in cases}


@pytest.mark.parametrize("rules", mostly_slow(["cuda", "mps"], quick=["mps"]))
def test_discrete_observations_normalisers_and_priorities(rules):
    check_all(rules, "extras")


@pytest.mark.slow
@either_rules
def test_every_agent(rules):
    check_all(rules, *AGENTS)


def rows_with_every_level():
    numbers, missing = [], {level for row in ROWS for level in row.items()}
    while missing:
        numbers.append(max(range(len(ROWS)), key=lambda number: len(missing & ROWS[number].items())))
        missing -= ROWS[numbers[-1]].items()
    return numbers


@pytest.mark.slow
@either_rules
@pytest.mark.parametrize("ddp", [False, True])
def test_rows_of_the_matrix(rules, ddp):
    """MPS's rules include CUDA's, so they get every pair of features. CUDA's get every feature.

    What only CUDA's rules reach is the fused Adam step, and float64 on the device.
    """
    numbers = range(len(ROWS)) if rules == "mps" else rows_with_every_level()
    check_all(rules, *(json.dumps([n, ROWS[n]]) for n in numbers if ROWS[n]["ddp"] == ddp))


@pytest.mark.slow
@either_rules
def test_several_agents(rules):
    pytest.importorskip("pettingzoo")
    check_all(rules, "team:mappo", "team:qmix", "team:self-play", "team:unlike-players")
