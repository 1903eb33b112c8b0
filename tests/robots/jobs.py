"""What `test_devices.py` runs on an accelerator, and on every rank of a sharded job."""

from functools import partial

import gymnasium as gym

from lightning_rl import BC, QChunking
from tests import toys
from tests.helpers import REPLAY, SMALL
from tests.integration.devices.job import whole_job
from tests.integration.distributed.sharded import PLACE, SGD, beside_ddp, resumes


def whole_jobs(on_device):
    """Flow policies, with a dataset that is kept apart and judged by its loss."""
    log = list(toys.episodes(gym.make("Pendulum-v1", max_episode_steps=7), 10))
    sizes = REPLAY | {"dataset": log, "dataset_share": 0.5, "offline": False}
    for place in ({}, {"acting_device": "learner", "buffer_device": "learner"}):
        actor = {"class": "FlowPolicy", "chunk": 4, "steps": 2, "relative_to": "observation"}
        whole_job(
            partial(QChunking, actor=actor, samples=2, **SMALL), "Pendulum-v1", sizes | place, on_device
        )
        whole_job(
            partial(BC, actor=actor, **SMALL), "Pendulum-v1", sizes | place | {"held_out": 0.4}, on_device
        )


def sharded():
    log = list(toys.episodes(gym.make("Pendulum-v1", max_episode_steps=7), 10))
    sizes = REPLAY | {"dataset": log, "dataset_share": 0.5, "offline": False, "microbatch_size": 8}
    options = SGD | SMALL | {"actor": {"class": "FlowPolicy", "chunk": 4, "steps": 2}}
    beside_ddp(partial(BC, **options), "Pendulum-v1", 50 * PLACE["devices"], held_out=0.4, **sizes)
    beside_ddp(
        make := partial(QChunking, samples=2, **options), "Pendulum-v1", 50 * PLACE["devices"], **sizes
    )
    resumes(make, "Pendulum-v1", sizes)
