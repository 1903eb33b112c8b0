"""What `test_two_ranks` runs on each rank."""

import datetime
import json
import pathlib

import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_rl import GRPO
from lightning_rl.core import shards
from tests.agents.grpo_by_hand import VARIANTS, check_updates
from tests.collect.test_groups import Stopping
from tests.helpers import SMALL, check_resume, digest, fit, weights

DDP = {"strategy": "ddp", "devices": 2}

if __name__ == "__main__":
    for variant in VARIANTS:
        check_updates(variant, trainer=DDP, microbatch_size=4)
    check_resume(
        lambda: GRPO(kl_coef=0.1, **SMALL), "CartPole-v1", 1500, 2, DDP.copy, group_size=3, batch_size=50
    )

    # With groups this small, a rank often has no row to learn from.
    def train(strategy):
        Stopping.steps.clear()
        agent = GRPO(
            drop_equal_groups=True, kl_coef=0.5, optimizer="SGD", lr=0.1, normalize_observations=True
        )
        sizes = {"group_size": 2, "num_envs": 2, "batch_size": 4, "microbatch_size": 2}
        return agent, fit(agent, Stopping, 200, None, DDP | {"strategy": strategy}, **sizes)[1]

    sharded, _ = train(ModelParallelStrategy(timeout=datetime.timedelta(seconds=120)))
    assert any(map(shards.is_sharded, sharded.reference.parameters()))
    gathered = torch.cat([shards.whole(parameter).flatten() for parameter in sharded.parameters()])
    agent, fitted = train("ddp")
    torch.testing.assert_close(gathered, weights(agent), rtol=0, atol=1e-5)
    notes = {"weights": digest(agent), "steps": Stopping.steps, "frames": agent.frames}
    pathlib.Path(f"{fitted.global_rank}.json").write_text(json.dumps(notes))
