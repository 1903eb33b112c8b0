import pytest
import torch

from tests.entities import jobs
from tests.integration.devices.test_cuda import GPU, short_evaluations
from tests.integration.devices.test_stand_in import check_all, either_rules, needs_stand_in
from tests.integration.distributed.test_ranks import finish, start
from tests.integration.distributed.test_sharded import JOB, check, needs_gloo


@pytest.mark.slow
@needs_stand_in
@either_rules
def test_on_the_stand_in(rules):
    check_all(rules, "tests.entities.jobs.whole_jobs")


@pytest.mark.cuda
@short_evaluations
def test_on_a_gpu():
    try:
        jobs.whole_jobs(lambda: GPU)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@needs_gloo
def test_sharded():
    finish(start(*JOB, case := "tests.entities.jobs.sharded"), timeout=3000)
    check(".", case)
