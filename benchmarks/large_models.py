"""A policy of 100M parameters under PPO with Adam, on gloo ranks (Linux).

`memory`: each rank's peak, with a checkpoint written, above that of a tiny policy; sharded against `ddp`.
`time`: seconds for an update on two sharded ranks, against a hand-written FSDP2 loop on the same network.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from lightning_rl import MLP, PPO, RLDataModule

LARGE, ROWS, UPDATES, ROUNDS = [4096] * 7, 32, 8, 3


def fit(
    strategy: str, ranks: int, hidden: list[int], passes: int, cycles: int, *callbacks: L.Callback
) -> L.Trainer:
    critic = {"class": "MLP", "hidden": [64]}
    agent = PPO(hidden=hidden, critic_network=critic, orthogonal_init=False, lr=1e-5)
    sizes = {"num_envs": ROWS, "frames_per_cycle": ROWS, "batch_size": ROWS, "passes": passes}
    data = RLDataModule("CartPole-v1", total_frames=ROWS * ranks * cycles, val_episodes=0, seed=0, **sizes)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy() if strategy == "fsdp2" else strategy,
        callbacks=list(callbacks),
        barebones=True,
    )
    trainer.fit(agent, data)
    return trainer


def peaks(strategy: str, ranks: int, size: str) -> None:
    trainer = fit(strategy, ranks, LARGE if size == "large" else [64], passes=2, cycles=2)
    trainer.save_checkpoint("last.ckpt")
    found = [0.0] * ranks
    dist.all_gather_object(found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    if trainer.is_global_zero:
        print(json.dumps(found))


def memory() -> None:
    def measure(*words: object) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, os.path.abspath(__file__), "peaks", *map(str, words)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    for ranks in (2, 4):
        above = {}
        for strategy in ("ddp", "fsdp2"):
            large, tiny = (measure(strategy, ranks, size) for size in ("large", "tiny"))
            above[strategy] = [round(one - other) for one, other in zip(large, tiny, strict=True)]
        print(f"{ranks} ranks, MB above a tiny policy: {above}. Ratio of the highest: ", end="")
        print(f"{max(above['fsdp2']) / max(above['ddp']):.2f}", flush=True)


class TakeTurns(L.Callback):
    """Times each cycle, with its acting and its gathering of the policy, and then the loop by hand."""

    def on_train_start(self, trainer: L.Trainer, agent: L.LightningModule) -> None:
        self.ours: list[float] = []
        self.theirs: list[float] = []
        self.model = nn.Sequential(*MLP(4, 2, LARGE, "Tanh"))
        for module in (*(layer for layer in self.model if isinstance(layer, nn.Linear)), self.model):
            fully_shard(module, mesh=agent.device_mesh["data_parallel"])
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-5, fused=True)

    def on_train_batch_start(self, *_: object) -> None:
        dist.barrier()
        self.began = time.perf_counter()

    def on_train_batch_end(self, *_: object) -> None:
        self.ours.append((time.perf_counter() - self.began) / UPDATES)
        self.on_train_batch_start()
        for _ in range(UPDATES):
            nn.functional.cross_entropy(
                self.model(torch.randn(ROWS, 4)), torch.randint(2, (ROWS,))
            ).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.theirs.append((time.perf_counter() - self.began) / UPDATES)


def timing() -> None:
    if fit("fsdp2", 2, LARGE, UPDATES, 1 + ROUNDS, turns := TakeTurns()).is_global_zero:
        ours, theirs = (statistics.median(seconds[1:]) for seconds in (turns.ours, turns.theirs))
        print(f"Seconds for an update: {ours:.2f}, and by hand {theirs:.2f}. Ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "time", "peaks"], help="peaks is one run of memory")
    parser.add_argument("run", nargs="*", help="for peaks: the strategy, the ranks, and large or tiny")
    options = parser.parse_args()
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    if options.what == "peaks":
        peaks(options.run[0], int(options.run[1]), options.run[2])
    else:
        (memory if options.what == "memory" else timing)()
