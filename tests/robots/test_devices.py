import pytest

from tests.integration.devices.test_cuda import GPU, short_evaluations
from tests.integration.devices.test_stand_in import check_all, either_rules, needs_stand_in
from tests.integration.distributed.test_ranks import finish, start
from tests.integration.distributed.test_sharded import JOB, check, needs_gloo
from tests.robots import jobs


@pytest.mark.slow
@needs_stand_in
@either_rules
def test_on_the_stand_in(rules):
    check_all(rules, "tests.robots.jobs.whole_jobs")


@pytest.mark.cuda
@short_evaluations
def test_on_a_gpu():
    jobs.whole_jobs(lambda: GPU)


@pytest.mark.slow
@needs_gloo
def test_sharded():
    finish(start(*JOB, case := "tests.robots.jobs.sharded"), timeout=3000)
    check(".", case)
