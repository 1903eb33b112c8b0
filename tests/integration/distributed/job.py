"""What the distributed tests run on every rank: `python -m tests.integration.distributed.job SCENARIO...`."""

import contextlib
import datetime
import functools
import hashlib
import json
import os
import pathlib
import signal
import sys

import lightning as L
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_rl import DQN, IQL, PPO, SAC, GradientBackend
from lightning_rl.core.ranks import Ranks
from lightning_rl.envs.layout import Layout
from lightning_rl.networks.normalizers import BoundedRewardNormalizer, Moments
from lightning_rl.update.step import UpdateContext
from tests import toys
from tests.helpers import (
    AGENTS,
    REPLAY,
    ROLLOUT,
    SMALL,
    built,
    digest,
    engine_for,
    fit,
    float16,
    rows,
    tiny,
    weights,
)
from tests.internals import engine_of, internals

DDP = json.loads(os.environ.get("TRAINER", '{"strategy": "ddp", "devices": 2}'))


def rank():
    return torch.distributed.get_rank()


class Witness(L.Callback):
    """Writes down what this rank ends with."""

    def __init__(self, name):
        self.name = name

    def on_train_end(self, trainer, agent):
        data = trainer.datamodule
        seen = data.buffer._rows[("observation",)] if agent.on_policy else rows(data)["observation"]
        streams = [hashlib.sha256(part.numpy().tobytes()).hexdigest() for part in seen.chunk(2)]
        metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
        result = {"weights": digest(agent), "streams": streams, "rows": len(data.buffer)}
        note(self.name, result | {"frames": data.frames, "updates": engine_of(agent).updates} | metrics)


def note(name, result):
    pathlib.Path(f"{name}.{rank()}.json").write_text(json.dumps(result))


def train(label, agent, env, frames, ckpt_path=None, trainer=(), callbacks=(), **sizes):
    options = DDP | {"callbacks": [Witness(label), *callbacks], "enable_checkpointing": bool(callbacks)}
    return fit(agent, env, frames, ckpt_path, options | dict(trainer), **sizes)


QUICK = ["PPO", "SAC"]


def normalised(name, label, ckpt_path=None, saves=True, **options):
    agent, env, sizes = tiny(name, normalize_observations=True, normalize_rewards=True, **options)
    every = 64 // sizes["frames_per_cycle"]
    savers = [ModelCheckpoint(name, "{step}", save_top_k=-1, every_n_train_steps=every)] if saves else []
    train(f"{name}-{label}", agent, env, 288, ckpt_path, (), savers, num_envs=2, **sizes)
    return f"{name}/step={every}.ckpt"


def agents(names=QUICK):
    for name in names:
        early = normalised(name, "whole")
        normalised(name, "resumed", early)


def other_agents():
    agents([name for name in AGENTS if name not in QUICK])


def compiled():
    for name in QUICK:
        normalised(name, "compiled", saves=False, compile=True)


def one_agent(label="one", **options):
    agent = SAC(normalize_observations=True, n_step=3, **SMALL)
    saver = ModelCheckpoint(label, "end", enable_version_counter=False)
    data, trainer = train(label, agent, "Pendulum-v1", 240, None, options, [saver], num_envs=2, **REPLAY)
    if trainer.is_global_zero:  # Under ddp_spawn, this is the parent.
        pathlib.Path(label, "parent.json").write_text(json.dumps([digest(agent), data.frames]))


def strategies():
    for name in os.environ["STRATEGIES"].split():
        one_agent(name, strategy=DDPStrategy() if name == "DDPStrategy" else name)


def variants():
    def batch_norm(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Linear(8, outputs))

    train("batch-norm", SAC(network=batch_norm, optimizer="SGD"), "Pendulum-v1", 120, **REPLAY)
    for strategy in ("ddp", "ddp_find_unused_parameters_true", "auto"):
        train(strategy, DQN(**SMALL), "CartPole-v1", 120, None, {"strategy": strategy}, **REPLAY)
    train("workers", DQN(**SMALL), "CartPole-v1", 120, workers=1, **REPLAY)
    train("native", PPO(**SMALL), "CartPole-v1", 600, num_envs=4, vectorize="native", frames_per_cycle=64)
    train("grown", SAC(n_step=3, **SMALL), "Pendulum-v1", 200, "single.ckpt", **REPLAY)


def cases():
    _, trainer = train(
        "uneven", agent := DQN(**SMALL), lambda: toys.Counter(999 if rank() else 7), 80, **REPLAY
    )

    class Lengths(toys.Counter):
        def reset(self, *, seed=None, options=None):
            self.length = 10 if rank() else 1
            return super().reset(seed=seed)

    data = fit(agent, Lengths, 8, None, DDP, test_episodes=5, **REPLAY)[0]
    note("test", trainer.test(agent, data, verbose=False)[0])

    moments = Moments(())
    moments.observe(torch.full((2,), 10.0 * rank()))
    moments.commit(Ranks(rank(), 2))
    note("moments", [moments.mean.item(), moments.variance.item(), moments.count])

    bounded = BoundedRewardNormalizer()
    bounded.observe(torch.tensor([0.0] * 49 + [-20.0 * rank()]))
    bounded.commit(Ranks(rank(), 2))
    note("bounded", bounded.scale.item())

    class Diverging(PPO):
        calls = 0

        def loss(self, batch):
            self.calls += 1
            loss, metrics = super().loss(batch)
            return loss, metrics | {"kl": torch.tensor(0.5 if rank() and self.calls == 3 else 0.001)}

    train("kl", Diverging(target_kl=0.02), "CartPole-v1", 128, frames_per_cycle=64, batch_size=8)

    class Stopper(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= rank() == 1 and trainer.global_step == 5

    train(
        "stop", DQN(**SMALL), "CartPole-v1", 400, None, {"enable_checkpointing": False}, [Stopper()], **REPLAY
    )

    def updated(ranks, part):
        torch.manual_seed(0)
        agent = built(DQN(optimizer="SGD", lr=0.1, **SMALL), spaces.Box(0, 1, (3,)), spaces.Discrete(2))
        batch = Layout(agent.spec).row(16, torch.device("cpu"))
        batch = {k: (torch.randn_like(v) if v.is_floating_point() else v)[part] for k, v in batch.items()}
        (backend := GradientBackend()).ranks = ranks
        setting = UpdateContext(agent.prepare, contextlib.nullcontext, 0.05, backend, None)
        engine_for(agent, setting).update(batch)
        return weights(agent.actor).tolist()

    half = slice(8 * rank(), 8 * rank() + 8)
    note("joined", [updated(Ranks(rank(), 2), half), updated(Ranks(), slice(None)), updated(Ranks(), half)])


def applied():
    from tests.envs.test_calls import Curriculum, Walk
    from tests.evaluation.test_estimation import COLUMNS, investing

    log = {"dataset": investing(100), "columns": COLUMNS, "val_episodes": 10, "test_episodes": 0}
    train("log", IQL(**SMALL), None, 200, batch_size=16, **log)
    others = {name: {"env": toys.Counter, "env_kwargs": {"length": len(name)}} for name in ("a", "bbb")}
    sizes = REPLAY | {"num_envs": 2, "val_envs": others, "val_episodes": 3}
    for label, path in (("curriculum", None), ("curriculum-resumed", "saved/step=10.ckpt")):
        callbacks = [Curriculum(), ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=10)]
        train(label, DQN(**SMALL), Walk, 160, path, (), callbacks, **sizes)
    train("warm", DQN(init_from="saved/step=10.ckpt"), Walk, 80, num_envs=2, **REPLAY)


def hooks():
    class Edited(DQN):
        def on_before_backward(self, loss):
            pass

        def on_after_backward(self):
            self.seen = self.actor.network.body[0].weight.grad.tolist()

        def on_before_optimizer_step(self, optimizer):
            for parameter in self.actor.parameters():
                parameter.grad *= 1 + 2 * rank()  # Doubled, on average.

    plain, agents = {"optimizer": "SGD", "max_grad_norm": None} | SMALL, []
    for scaled in (dict, lambda: float16(256.0)):
        for agent in (Edited(lr=0.01, **plain), DQN(lr=0.02, **plain)):
            fit(agent, "CartPole-v1", 64, None, DDP | scaled(), **REPLAY)
            agents.append(agent)
    note("hooks", {"weights": [weights(agent).tolist() for agent in agents], "seen": agents[0].seen})


def side_group():
    """The default group is not plain gloo, as under NCCL, and no interface is named."""

    class Unnamed(DDPStrategy):
        def setup_environment(self):
            super().setup_environment()
            del os.environ["GLOO_SOCKET_IFNAME"]

    strategy = Unnamed(process_group_backend="cpu:gloo", timeout=datetime.timedelta(seconds=77))
    data, _ = train("side", DQN(**SMALL), "CartPole-v1", 120, None, {"strategy": strategy}, **REPLAY)
    group = internals(data).ranks.group
    timeout = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    note("group", [group is torch.distributed.group.WORLD, timeout, "GLOO_SOCKET_IFNAME" in os.environ])


def torchrl():
    from examples.torchrl_losses import TorchRLPPO, TorchRLSAC

    for cls, sizes in ((TorchRLSAC, REPLAY), (TorchRLPPO, ROLLOUT)):
        env, sizes = functools.partial(toys.Match, cls is TorchRLSAC), sizes | {"num_envs": 2}
        data, trainer = train(cls.__name__, agent := cls(lr=5e-3), env, 1000, **sizes)
        note(f"{cls.__name__}-test", trainer.test(agent, data, verbose=False)[0])


def signalled(number):
    class Struck(L.Callback):
        def on_train_batch_start(self, trainer, agent, *_):
            if rank() == 1 and trainer.global_step == 12:
                note("struck", engine_of(agent).updates)
                os.kill(os.getpid(), number)

    train(
        "never", DQN(**SMALL), "CartPole-v1", 1e6, None, {"enable_checkpointing": False}, [Struck()], **REPLAY
    )


def terminated():
    signalled(signal.SIGTERM)


def killed():
    signalled(signal.SIGKILL)


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        globals()[scenario]()
