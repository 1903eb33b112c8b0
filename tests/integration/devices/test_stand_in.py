"""Runs on an accelerator that has the placement rules of CUDA or of MPS, and none of their kernels."""

import json
import os

import pytest
import torch

from tests.helpers import AGENTS, python
from tests.integration.test_matrix import ROWS, label

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in needs torch 2.13")
either_rules = pytest.mark.parametrize("rules", ["cuda", "mps"])


def check_all(rules, *cases):
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1"}
    printed = python("-m", "tests.integration.devices.job", rules, *cases, env=variables, timeout=1200).stdout
    assert {line for line in printed.splitlines() if "passed" in line} == {f"passed {c}" for c in cases}


def test_discrete_observations_normalisers_and_priorities():
    check_all("mps", "extras")


@pytest.mark.slow
@either_rules
def test_every_agent(rules):
    check_all(rules, *AGENTS, "extras")


@pytest.mark.slow
@either_rules
@pytest.mark.parametrize("number", range(len(ROWS)), ids=lambda number: label(ROWS[number]))
def test_every_row_of_the_matrix(rules, number):
    check_all(rules, json.dumps([number, ROWS[number]]))


@pytest.mark.slow
@either_rules
def test_several_agents(rules):
    pytest.importorskip("pettingzoo")
    check_all(rules, "team:mappo", "team:qmix", "team:self-play", "team:unlike-players")
