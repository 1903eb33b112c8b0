"""Checks of sharding that run on every rank: `python -m tests.integration.distributed.sharded CASE...`.

A case is a key of `CASES`, or a function's dotted name. Each gets a folder of its name, in which every rank
writes `passed` or its traceback.
"""

import datetime
import json
import os
import pathlib
import pkgutil
import sys
import traceback
import warnings
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from lightning_rl import (
    DQN,
    MLP,
    PPO,
    SAC,
    Criterion,
    Extension,
    RLError,
    RLModule,
    default_callbacks,
)
from lightning_rl.core.shards import is_sharded, local, whole
from tests.helpers import (
    AGENTS,
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    data_for,
    fit,
    mlp,
    tensors_in,
    tiny,
    trainer,
)
from tests.internals import engine_of

PLACE = json.loads(os.environ.get("PLACE", '{"accelerator": "cpu", "devices": 2}'))
#: Ranks that wait for each other in vain fail, and do not hang.
PATIENCE = datetime.timedelta(seconds=120)
SGD = {"optimizer": {"class": "SGD", "momentum": 0.9}, "lr": 0.02}


def sharded(**options):
    return PLACE | {"strategy": ModelParallelStrategy(timeout=PATIENCE, **options)}


def ddp():
    return PLACE | {"strategy": DDPStrategy(timeout=PATIENCE)}


def state(agent):
    return tensors_in({name: whole(value) for name, value in agent.state_dict().items()})


def beside_ddp(make, env, frames, *, atol=1e-5, strategy=(), with_trainer=dict, **sizes):
    """A sharded fit ends with the weights and the metrics of `ddp`'s."""
    sizes = {"val_episodes": 3, "frames_per_epoch": frames // 2, "eval_max_steps": 30} | sizes
    agents = [make(), make()]
    for agent, place in zip(agents, (ddp(), sharded(**dict(strategy))), strict=True):
        fit(agent, env, frames, None, place | {"enable_checkpointing": False} | with_trainer(), **sizes)
    plain, agent = agents
    assert engine_of(agent).updates >= 20
    assert sum(p.numel() for p in agent.parameters() if is_sharded(p)) > 0
    torch.testing.assert_close(state(agent), state(plain), rtol=0, atol=atol)
    ours, theirs = ({k: v for k, v in a.trainer.callback_metrics.items() if "time/" not in k} for a in agents)
    assert "val/return" in ours
    torch.testing.assert_close(ours, theirs, rtol=100 * atol, atol=100 * atol)
    return agent


def same_as_ddp(name, options=(), **sizes):
    options = SGD | {"normalize_observations": True, "max_grad_norm": 0.3} | dict(options)
    _, env, own = tiny(name)
    frames = (192 if "passes" in own else 100) * PLACE["devices"]
    return beside_ddp(lambda: tiny(name, **options)[0], env, frames, **own | sizes)


def in_float64(name):
    """A world model's gradients magnify rounding, so it is compared where there is next to none."""
    _, env, sizes = tiny(name)

    def make():
        agent = tiny(name, **SGD, max_grad_norm=0.3)[0]
        return agent.build_networks(data_for(env, 200, **sizes)).double()

    beside_ddp(make, env, 160, atol=1e-10, **sizes)


def team(case):
    from tests.multiagent.combinations import CASES, IMAGE, Crowd

    name, options, data = CASES[case]
    data = {key: value for key, value in data.items() if key not in ("export", "ranks", "workers")}
    env = data.pop("env")
    options = options | SGD | ({"encoders": IMAGE} if env is Crowd and "players" not in data else {})
    beside_ddp(lambda: tiny(name, **options)[0], env, 400, num_envs=2, **tiny(name)[2] | data)


class Hooked(SAC):
    """What Lightning's users do by habit, to sharded parameters and to the whole temperature together."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05, foreach=True)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def backward(self, loss):
        (2 * loss).backward()

    def on_before_optimizer_step(self, optimizer):
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        self.log("norm", whole(nn.utils.get_total_norm(gradients)))

    def configure_gradient_clipping(self, optimizer, *_):
        self.clip_gradients(optimizer, 0.2, "norm")


def hooks():
    beside_ddp(lambda: Hooked(**SMALL), "Pendulum-v1", 200, **REPLAY)


class Meddler(L.Callback):
    """Freezes a layer, edits another, and acts on one rank alone."""

    def on_train_batch_end(self, trainer, agent, *_):
        first, last = agent.actor.network.body[0], agent.actor.network.body[-1]
        if trainer.global_step == 8:
            first.requires_grad_(False)
            self.frozen = local(first.weight).clone()
        if trainer.global_step == 12:
            assert torch.equal(self.frozen, local(first.weight))
            first.requires_grad_(True)
            last.weight.data.mul_(-3)
            agent.actor.network.body.gain = 0.1
            if is_sharded(last.weight):
                with pytest.raises(RLError, match="weights have been edited"):
                    agent.act(np.zeros(3, np.float32))
        elif trainer.is_global_zero:
            agent.act(np.zeros(3, np.float32))


def meddling():
    class Body(MLP):
        gain = 1.0

        def forward(self, x):
            return self.gain * super().forward(x)

    same_as_ddp("SAC", {"network": Body}, with_trainer=lambda: {"callbacks": [Meddler()]})


def frozen_and_tied():
    class Body(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.fixed = nn.Linear(inputs, 8).requires_grad_(False)
            self.one, self.other, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, outputs)
            self.other.weight = self.one.weight
            self.inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))

        def forward(self, x):
            x = self.other(self.one(self.fixed(x)).tanh())
            return self.last(self.inner(x.view(-1, 2, 4)).flatten(1))

    agent = same_as_ddp("DQN", {"network": Body})
    body = agent.actor.network.body
    assert [is_sharded(layer.weight) for layer in (body.fixed, body.one, body.last)] == [False, False, True]


def microbatches():
    reductions = []

    class Counter(L.Callback):
        def on_train_start(self, trainer, agent):
            if hasattr(last := agent.critic.body[-1], "set_all_reduce_hook"):
                last.set_all_reduce_hook(reductions.append)

    options = {"activation_checkpointing": True, "hidden": [8, 8, 8]}
    agent = same_as_ddp("PPO", options, microbatch_size=5, with_trainer=lambda: {"callbacks": [Counter()]})
    # Three more passes check, once, that the loss can be divided.
    assert len(reductions) == engine_of(agent).updates + 3


def chosen_units():
    class Whole(DQN):
        def configure_sharding(self):
            return {self.actor.network.body: None}

    agent = beside_ddp(lambda: Whole(**SMALL, **SGD, target_every=7), "CartPole-v1", 200, **REPLAY)
    assert type(agent.target.network.body).__name__ == "FSDPMLP"


class Parallel(DQN):
    def configure_sharding(self):
        plan = {"2": ColwiseParallel(), "4": RowwiseParallel()}
        return super().configure_sharding() | {self.actor.network.body: plan}


def tensor_parallel():
    options = {
        "hidden": [8, 16],
        "target_every": 7,
        "max_grad_norm": 0.3,
        "encoders": {"observation": "MLPEncoder"},
    }
    frames, strategy = 100 * PLACE["devices"], {"tensor_parallel_size": 2}
    agent = beside_ddp(lambda: Parallel(**options, **SGD), "CartPole-v1", frames, strategy=strategy, **REPLAY)
    assert local(agent.actor.network.body[4].weight).shape[1] == 8
    resumes(lambda: Parallel(**options), "CartPole-v1", REPLAY, **strategy)


def resumes(make, env, sizes, **strategy):
    """Exactly, from a save in the middle. The agent that loads on one device has the same weights."""
    every = 64 // sizes["frames_per_cycle"]
    agents, sizes = [make(), make()], sizes | {"num_envs": 2}
    for agent, start in zip(agents, (None, f"step={every}.ckpt"), strict=True):
        savers = [] if start else [ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=every)]
        options = sharded(**strategy) | {"callbacks": savers, "enable_checkpointing": not start}
        _, fitted = fit(agent, env, 144 * PLACE["devices"], start, options, **sizes)
    assert os.path.isdir(f"step={every}.ckpt") == strategy.get("save_distributed_checkpoint", True)
    assert_same(*map(state, agents))
    fitted.save_checkpoint("end.ckpt")
    assert_same(state(type(agent).load_from_checkpoint("end.ckpt")), state(agent))
    return agent


def resume(name, options=(), **strategy):
    _, env, sizes = tiny(name)
    options = {"normalize_observations": True, "normalize_rewards": True} | dict(options)
    agent = resumes(lambda: tiny(name, **options)[0], env, sizes, **strategy)
    if (weights := state(agent)) and dist.get_rank() == 0:
        torch.save(weights, "weights.pt")


def takes_over():
    """The checkpoint of another number of ranks, with its weights and Adam's moments."""

    class Compare(L.Callback):
        def on_train_start(self, trainer, agent):
            assert_same(state(agent), state(RLModule.load_from_checkpoint(path)))
            for optimizer, before in zip(trainer.optimizers, io.read(path)["optimizer_states"], strict=True):
                for index, own in optimizer.state_dict()["state"].items():
                    assert_same({key: whole(value) for key, value in own.items()}, before["state"][index])
                    compared.append(index)

    from lightning_rl.checkpoint import io

    for path in os.environ["CHECKPOINTS"].split(os.pathsep):
        agent, env, sizes = tiny("SAC", normalize_observations=True, normalize_rewards=True)
        options, compared = sharded() | {"callbacks": [Compare()], "enable_checkpointing": False}, []
        data, _ = fit(agent, env, 400, path, options, num_envs=2, **sizes)
        assert (data.frames, len(compared)) == (400, 9)


def whole_run():
    """The default callbacks, workers and episodes of unequal lengths, then a test."""
    agent = PPO(hidden=[300, 300], lr=1e-3, extensions=["RND"])
    data = data_for(
        "CartPole-v1", 768, num_envs=2, workers=1, val_episodes=3, frames_per_epoch=256, **ROLLOUT
    )
    fitted = trainer(**sharded(), callbacks=default_callbacks("run")[:2])
    fitted.fit(agent, data)
    assert (os.path.isdir("run/last.ckpt"), os.path.isfile("run/best.ckpt")) == (True, True)
    assert len(os.listdir("run/last.ckpt")) == 2  # The index, and the latest shards alone.
    (result,) = fitted.test(agent, data, ckpt_path="best", verbose=False)
    best = PPO.load_from_checkpoint("run/best.ckpt")
    assert_same(state(agent), state(best))
    assert result == trainer(**ddp()).test(best, data, verbose=False)[0]
    observations = torch.randn(20, 4)
    assert torch.equal(agent(observations).cpu(), best(observations))
    with pytest.raises(RLError, match="predict calls a sharded network"):
        agent.predict(observations)
    fresh = PPO(hidden=[300, 300], lr=1e-3, extensions=["RND"])
    trainer(**sharded()).validate(fresh, data, ckpt_path="run/last.ckpt", verbose=False)
    assert_same(state(fresh), state(PPO.load_from_checkpoint("run/last.ckpt")))


def links_and_leftovers():
    """A save replaces a link, and not the folder that it leads to, and clears what a killed one left."""
    if dist.get_rank() == 0:
        pathlib.Path("step=12.ckpt.partial").touch()
        pathlib.Path("last.ckpt.partial").mkdir()
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=12, save_last="link")
    _, fitted = fit(DQN(**SMALL), "CartPole-v1", 120, None, sharded() | {"callbacks": [saver]}, **REPLAY)
    assert os.path.islink("last.ckpt")
    fitted.save_checkpoint("last.ckpt")
    assert [DQN.load_from_checkpoint(name).frames for name in ("step=12.ckpt", "last.ckpt")] == [96, 120]
    assert not list(pathlib.Path().glob("*.partial"))
    # A fixed name that is behind last.ckpt is set aside, while the run resumes from it.
    fitted.strategy.barrier()
    if dist.get_rank() == 0:
        os.rename("step=12.ckpt", "fixed.ckpt")
    savers = [ModelCheckpoint(".", "fixed", save_last=True, enable_version_counter=False)]
    fit(DQN(**SMALL), "CartPole-v1", 120, "fixed.ckpt", sharded() | {"callbacks": savers}, **REPLAY)
    assert os.path.isdir("earlier/0/fixed.ckpt")


def asynchronous():
    same_as_ddp("PPO", asynchronous=True)


def hollow():
    """Rank 1 builds without memory for its large layers, and still gets the weights of `ddp`."""

    class Measured(DQN):
        def build(self, networks):
            actor = super().build(networks)
            for index in (2, 4):
                self.register_buffer(f"first_{index}", actor.network.body[index].weight.detach().clone())
            self.total = actor.network.body[2].weight.detach().sum()
            held = {p.data_ptr(): p.numel() for p in (*actor.parameters(), *self.target.parameters())}
            sizes.append(sum(held.values()))
            return actor

    sizes = []
    agent = beside_ddp(
        lambda: Measured(hidden=[256] * 5, target_every=7, **SGD), "CartPole-v1", 200, **REPLAY
    )
    torch.testing.assert_close(agent.total, agent.first_2.sum().cpu())
    assert sizes[1] == sizes[0] if dist.get_rank() == 0 else sizes[1] < sizes[0] / 6


def refusals():
    def refused(words, agent, callbacks=(), **strategy):
        options = sharded(**strategy) | {"callbacks": list(callbacks), "enable_checkpointing": False}
        with pytest.raises(RLError, match=words):
            fit(agent, "CartPole-v1", 120, None, options, val_episodes=2, **REPLAY)

    def units(choose, **options):
        return type("Own", (DQN,), {"configure_sharding": choose})(**options)

    class Reader(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.layer = nn.Linear(inputs, outputs)

        def forward(self, x):
            return x @ self.layer.weight.T

    class Judge(Extension):
        def criteria(self):
            return [Criterion("q", lambda episode: self.agent.actor(episode).logits.sum().item())]

    class Replace(L.Callback):
        def on_train_batch_end(self, trainer, agent, *_):
            agent.actor.network.body[0] = nn.Linear(4, 16)

    class Norms(L.Callback):
        def on_before_optimizer_step(self, trainer, agent, optimizer):
            grad_norm(agent, 2)

    refused("cannot do on sharded tensors", DQN(**SMALL), [Norms()])
    refused("cannot do on sharded tensors", DQN(**SMALL, optimizer="Adafactor"))
    refused("compile needs whole networks", DQN(compile=True))
    refused("gradient_backend needs whole", DQN(gradient_backend="StrategyBackend"))
    refused("WeightAveraging needs whole", DQN(), [WeightAveraging()])
    refused("must be the number of ranks", DQN(), data_parallel_size=3)
    refused("gives no tensor-parallel plan", DQN(), tensor_parallel_size=2)
    refused("gives a tensor-parallel plan", Parallel())
    refused(
        "layer 1 of MLP is random", Parallel(network=mlp(hidden=[8, 8], dropout=0.1)), tensor_parallel_size=2
    )
    refused("MLP has no layer '4'", Parallel(**SMALL), tensor_parallel_size=2)
    refused("must return a dictionary", units(lambda self: [self.actor]))
    refused("QNetwork returns a", units(lambda self: {self.actor: None, self.actor.network: None}))
    refused("gives no unit", units(lambda self: {}))
    refused("a ModuleList is not", units(lambda self: {self.actor.network.encoder.parts: None}))
    refused("target follows a part of a unit", units(lambda self: {self.actor: None}))
    refused("reads a sharded weight without calling", DQN(network=Reader))
    refused("The criterion .*q calls a sharded network", DQN(**SMALL, extensions=[Judge()]))
    refused("layers of a sharded policy cannot be replaced", DQN(**SMALL), [Replace()])
    fit(agent := DQN(**SMALL), "CartPole-v1", 48, None, sharded(), **REPLAY)
    with pytest.raises(RLError, match="an earlier Trainer has sharded this agent"):
        fit(agent, "CartPole-v1", 48, None, ddp(), **REPLAY)


def mixed():
    same_as_ddp("SAC", with_trainer=lambda: {"precision": "bf16-mixed"}, atol=1e-3)


#: Their networks and objectives are of the same kinds as others'.
ALIKE = ("TQC", "DroQ", "SimBa", "FastTD3", "QR-DQN", "TD3BC")
RESET = {"class": "PeriodicReset", "every": 8}
CASES = {name: partial(same_as_ddp, name) for name in AGENTS if name not in ALIKE}
CASES |= {f"team-{name}": partial(team, name) for name in ("ranks", "ranks-replay", "self-play", "sac")}
CASES |= {
    "DreamerV3": partial(in_float64, "DreamerV3"),
    "Adam": partial(same_as_ddp, "TD3", {"optimizer": "AdamW", "lr": 1e-3}),
    "RMSprop": partial(resume, "DQN", {"optimizer": "RMSprop"}),
    "GRU": partial(same_as_ddp, "DQN", {"memory": "GRU", "sequence_length": 4, "burn_in": 2}),
    "Attention": partial(same_as_ddp, "PPO", {"memory": "Attention", "sequence_length": 4}),
    "extensions": partial(same_as_ddp, "SAC", {"extensions": ["RND", "CorrelatedNoise", RESET]}),
    "anchor": partial(same_as_ddp, "SAC", {"anchor": 4, "memory": "GRU", "sequence_length": 4, "burn_in": 2}),
    "priorities": partial(same_as_ddp, "DQN", {"n_step": 3}, priority_alpha=0.7, microbatch_size=6),
    "recomputed": partial(same_as_ddp, "SimBa", {"activation_checkpointing": True}),
    "resume": partial(resume, "SAC"),
    "resume-PPO": partial(resume, "PPO", {"network": mlp(batch_renorm=True)}),
    "resume-file": partial(resume, "SAC", save_distributed_checkpoint=False),
}
OWN = [hooks, meddling, frozen_and_tied, microbatches, chosen_units, tensor_parallel, whole_run, asynchronous]
CASES |= {case.__name__: case for case in (*OWN, hollow, refusals, mixed, links_and_leftovers, takes_over)}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # The launcher starts the other ranks in this folder, so it must run before any case.
    fit(DQN(**SMALL), "CartPole-v1", 8, None, ddp(), **REPLAY)
    home = pathlib.Path.cwd()
    for case in sys.argv[1:]:
        (home / case).mkdir(exist_ok=True)
        os.chdir(home / case)
        try:
            (CASES.get(case) or pkgutil.resolve_name(case))()
            outcome = "passed"
        except Exception:
            outcome = traceback.format_exc()
        pathlib.Path(f"{dist.get_rank()}.txt").write_text(outcome)
        dist.barrier()
