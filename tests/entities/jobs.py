"""What `test_devices.py` runs on an accelerator, and on every rank of a sharded job."""

from functools import partial

from lightning_rl import DQN, GRPO, PPO, TSP
from tests.entities.toys import Shelf, Successor
from tests.helpers import REPLAY, ROLLOUT, SMALL, check_resume
from tests.integration.devices.job import device_type
from tests.integration.distributed.sharded import PLACE, SGD, beside_ddp, resumes


def repeatable(on_device):
    return on_device() | {"deterministic": True}


def whole_jobs(on_device):
    """Sets and graphs, pointed at from replay and from groups, the last in an env on the device."""
    tours = {"env_kwargs": {"cities": 4, "num_envs": 8, "device": device_type(on_device)}, "group_size": 4}
    tours |= {"choose_from": "cities", "action_mask": "unvisited"}
    for place in ({}, {"acting_device": "learner", "buffer_device": "learner"}):
        for make, env, stop, sizes in (
            (partial(DQN, n_step=2, **SMALL), Shelf, 12, REPLAY | {"choose_from": "shelf"}),
            (
                partial(PPO, normalize_observations=True),
                Successor,
                1,
                ROLLOUT | {"choose_from": "observation"},
            ),
            (partial(GRPO, actor={"class": "AttentionModel", "static": ["position"]}), TSP, 1, tours),
        ):
            options = sizes | place | {"val_episodes": 1, "test_episodes": 2, "best_of": 2}
            _, fitted = check_resume(make, env, 64, stop, partial(repeatable, on_device), **options)
            assert (
                "test/best/return"
                in fitted.test(fitted.lightning_module, fitted.datamodule, verbose=False)[0]
            )


def sharded():
    sizes = REPLAY | {"choose_from": "shelf", "microbatch_size": 8}
    beside_ddp(make := partial(DQN, dueling=True, **SGD | SMALL), Shelf, 80 * PLACE["devices"], **sizes)
    resumes(make, Shelf, sizes)
    beside_ddp(partial(PPO, **SGD), Successor, 160 * PLACE["devices"], choose_from="observation", **ROLLOUT)
    make = partial(GRPO, actor={"class": "AttentionModel", "static": ["value"]}, **SGD)
    beside_ddp(make, Shelf, 160 * PLACE["devices"], choose_from="shelf", passes=2, batch_size=16)
