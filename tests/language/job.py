"""Two ranks, in episodes of several turns: `python -m tests.language.job MODEL LORA`."""

import json
import pathlib
import sys

import torch

from lightning_rl import RLModule
from lightning_rl.core.shards import is_sharded
from lightning_rl.language import scoring
from tests.helpers import assert_same, first_difference, fit
from tests.integration.distributed.sharded import ddp, sharded, state
from tests.language.tiny import WORDS, Calculator, grpo


def run(place, ckpt_path=None, max_steps=-1, **options):
    agent = grpo(sys.argv[1], int(sys.argv[2]) or None, 1e-3, kl_coef=0.1, optimizer="SGD", **options)
    sizes = {"group_size": 4, "microbatch_size": 8, "val_episodes": 3}
    fit(agent, Calculator, 100, ckpt_path, place() | {"max_steps": max_steps}, **sizes)
    return agent


if __name__ == "__main__":
    scoring._LOGITS_PER_ROW = 2 * len(WORDS)
    ends = {}
    for place in (ddp, sharded):
        ends[place.__name__], stopped = state(run(place)), run(place, max_steps=1)
        stopped.trainer.save_checkpoint(path := f"{place.__name__}.ckpt")
        assert first_difference(state(stopped), ends[place.__name__])
        assert_same(state(RLModule.load_from_checkpoint(path)), state(stopped))
        assert_same(state(run(place, path)), ends[place.__name__])
    assert any(map(is_sharded, stopped.parameters()))
    ends["recomputed"] = state(run(sharded, activation_checkpointing=True))
    torch.distributed.broadcast_object_list(of_first := [ends["ddp"]])
    assert_same(of_first[0], ends["ddp"])
    for end in ends.values():
        torch.testing.assert_close(end, ends["ddp"], rtol=0, atol=1e-5)
    pathlib.Path(f"job.{torch.distributed.get_rank()}.json").write_text(json.dumps(list(ends)))
