"""What `test_two_ranks` runs on each rank."""

import json
import pathlib

from lightning_rl import GRPO
from tests.agents.grpo_by_hand import VARIANTS, check_updates
from tests.collect.test_groups import Stopping
from tests.helpers import SMALL, check_resume, digest, fit

DDP = {"strategy": "ddp", "devices": 2}

if __name__ == "__main__":
    for variant in VARIANTS:
        check_updates(variant, trainer=DDP, microbatch_size=4)
    check_resume(
        lambda: GRPO(kl_coef=0.1, **SMALL), "CartPole-v1", 1500, 2, DDP.copy, group_size=3, batch_size=50
    )

    # With groups this small, a rank often has no row to learn from. Sharding needs equally many passes.
    class Counting(GRPO):
        calls = 0

        def prepare(self, batch, **options):
            self.calls += 1
            return super().prepare(batch, **options)

    agent = Counting(drop_equal_groups=True, kl_coef=0.1, normalize_observations=True, **SMALL)
    data, fitted = fit(
        agent, Stopping, 300, None, DDP, group_size=2, num_envs=2, batch_size=4, microbatch_size=2
    )
    notes = {"calls": agent.calls, "weights": digest(agent), "steps": Stopping.steps, "frames": data.frames}
    pathlib.Path(f"{fitted.global_rank}.json").write_text(json.dumps(notes))
