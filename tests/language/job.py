"""Two ranks: a whole run, a stopped one and its resume, in episodes of several turns."""

import json
import pathlib
import sys

import torch

from tests.helpers import digest, fit
from tests.language.tiny import Calculator, grpo


def run(ckpt_path=None, **limit):
    options = {"devices": 2, "strategy": "ddp"} | limit
    sizes = {"group_size": 4, "microbatch_size": 5, "val_episodes": 3}
    return fit(grpo(sys.argv[1], kl_coef=0.1), Calculator, 200, ckpt_path, options, **sizes)[1]


if __name__ == "__main__":
    whole, stopped = run(), run(max_steps=2)
    stopped.save_checkpoint("stopped.ckpt")
    digests = [digest(trainer.lightning_module) for trainer in (whole, stopped, run("stopped.ckpt"))]
    pathlib.Path(f"job.{torch.distributed.get_rank()}.json").write_text(json.dumps(digests))
