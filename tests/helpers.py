import hashlib
import math
import subprocess
import sys
from collections.abc import Mapping

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_rl import BC, DQN, IQL, PPO, PQN, SAC, TD3, TD3BC, TDMPC2, XQC, DreamerV3, RLDataModule
from lightning_rl.buffers.dataset import MixedBuffer
from lightning_rl.buffers.restore import histories
from lightning_rl.core.fields import to_tensordict
from lightning_rl.datasets.logs import LogReader
from lightning_rl.specs import EnvSpec, Space
from lightning_rl.update.engine import Engine
from tests.internals import internals

SMALL = {"hidden": [16]}
ROLLOUT = {"frames_per_cycle": 32, "batch_size": 16, "passes": 2}
REPLAY = {"frames_per_cycle": 4, "batch_size": 16, "learning_starts": 40, "updates_per_frame": 0.5}
ATOMS = {"class": "Atoms", "low": -3, "high": 3, "atoms": 13}
PLANNER = {"class": "MPPI", "samples": 24, "proposals": 4, "elites": 6, "iterations": 2}
TINY_MODEL = {"horizon": 2, "latent": 16, "encoder_hidden": [16], "critics": 2}
RSSM = {"class": "RSSM", "recurrent": 16, "blocks": 2, "hidden": 16, "latents": 4, "classes": 4}
TINY_DREAM = {"sequence_length": 4, "horizon": 2, "channels": 2}


def mlp(**options):
    return {"class": "MLP", **SMALL, **options}


#: Each agent's class, whether its actions are continuous, and options that make it tiny.
AGENTS = {
    "PPO": (PPO, False, SMALL),
    "SAC": (SAC, True, SMALL),
    "TD3": (TD3, True, SMALL),
    "DQN": (DQN, False, SMALL | {"target_every": 7}),
    "TQC": (SAC, True, SMALL | {"critic_head": {"class": "Quantiles", "quantiles": 5, "drop": 1}}),
    "CrossQ": (SAC, True, {"tau": None, "actor_every": 3, "network": mlp(batch_renorm=True)}),
    "DroQ": (SAC, True, SMALL | {"critic_network": mlp(dropout=0.01, layer_norm=True)}),
    "SimBa": (SAC, True, {"network": {"class": "SimBa", "width": 8}, "optimizer": "AdamW"}),
    "FastTD3": (TD3, True, {"hidden": [32, 32], "critic_head": ATOMS, "actor_every": 4}),
    "Rainbow": (
        DQN,
        False,
        {"target_every": 7, "dueling": True, "critic_head": ATOMS, "network": mlp(noisy=True)},
    ),
    "QR-DQN": (
        DQN,
        False,
        SMALL | {"target_every": 7, "critic_head": {"class": "Quantiles", "quantiles": 5}},
    ),
    "PQN": (PQN, False, SMALL),
    "XQC": (XQC, True, SMALL | {"critic_hidden": [32], "critic_head": ATOMS | {"low": -6, "high": 6}}),
    "TDMPC2": (TDMPC2, True, SMALL | TINY_MODEL | {"planner": PLANNER, "lr_by_part": None}),
    "DreamerV3": (DreamerV3, False, SMALL | TINY_DREAM | {"rssm": RSSM}),
    "BC": (BC, True, SMALL),
    "TD3BC": (TD3BC, True, SMALL),
    "IQL": (IQL, True, SMALL),
}
MODEL_BASED = ["TDMPC2", "DreamerV3"]
OFFLINE = ["BC", "TD3BC", "IQL"]


def mostly_slow(cases, quick):
    """Parameters of which plain `pytest` runs only the `quick` ones."""
    values = [case if isinstance(case, tuple) else (case,) for case in cases]
    marks = [() if case in quick else pytest.mark.slow for case in cases]
    return [pytest.param(*value, marks=mark) for value, mark in zip(values, marks, strict=True)]


def tiny(name, **options):
    """An agent, the id of a real env that fits it, and small sizes for its data."""
    cls, continuous, defaults = AGENTS[name]
    sizes = ROLLOUT if cls.on_policy else REPLAY | ({"offline": False} if name in OFFLINE else {})
    return cls(**defaults | options), "Pendulum-v1" if continuous else "CartPole-v1", dict(sizes)


def able(name, **options):
    """A model-based agent that is large enough to learn a toy, and the sizes for its data."""
    own = {"TDMPC2": {"lr_by_part": {"encoder": 1e-3}}}.get(name) or {
        "lr_by_part": {"actor": 2e-3},
        "rssm": RSSM | {"recurrent": 32, "hidden": 32},
    }
    agent, _, sizes = tiny(name, hidden=[64], lr={"start": 1e-2, "end": 1e-3}, **own | options)
    return agent, sizes | {"batch_size": 128, "updates_per_frame": 1, "learning_starts": 400}


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"accelerator": "cpu", "num_sanity_val_steps": 0}
    return L.Trainer(**quiet | {"enable_checkpointing": "callbacks" in options} | options)


def data_for(env, frames, **options):
    defaults = {"seed": 0, "val_episodes": 0, "test_episodes": 20, "frames_per_epoch": frames}
    return RLDataModule(env, total_frames=frames, **defaults | options)


def fit(agent, env, frames, ckpt_path=None, with_trainer=None, **options):
    data, fitted = data_for(env, frames, **options), trainer(**with_trainer or {})
    fitted.fit(agent, data, ckpt_path=ckpt_path)
    return data, fitted


def trained(agent, *callbacks, frames=128, ckpt_path=None, save=None, max_steps=-1, plugins=None, **sizes):
    """The agent after a short fit on a real env that suits it."""
    env = "Pendulum-v1" if isinstance(agent, (SAC, TD3)) else "CartPole-v1"
    options = {"callbacks": list(callbacks), "enable_checkpointing": False, "max_steps": max_steps}
    sizes = (ROLLOUT if agent.on_policy else REPLAY) | sizes
    _, fitted = fit(agent, env, frames, ckpt_path, options | {"plugins": plugins}, **sizes)
    if save:
        fitted.save_checkpoint(save)
    return agent


class Midway(L.Callback):
    """Calls `change(trainer, agent)` at frame 64, and notes the actor's weights just after."""

    def __init__(self, change):
        self.change, self.actor = change, None

    def on_train_batch_start(self, trainer, agent, *_):
        if agent.frames == 64:
            self.change(trainer, agent)
            self.actor = weights(agent.actor)


def float16(scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=4)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def score(agent, env, frames, **options):
    data, fitted = fit(agent, env, frames, **options)
    return fitted.test(agent, data, verbose=False)[0]["test/return"]


def built(agent, observation_space, action_space, mask=None):
    spaces = Space.of(observation_space, "observation"), Space.of(action_space, "action")
    internals(agent).build_for(EnvSpec(*spaces, mask))
    return agent


def ready(agent, env, **options):
    """The agent with untrained networks for an env."""
    return agent.build_networks(RLDataModule(env, total_frames=1000, seed=0, **options))


def engine_for(agent, setting):
    engine = Engine(compile=False)
    engine.arrange(internals(agent).update_plan(), agent.configure_optimizers(), setting)
    return engine


def rows(data):
    """Everything in a replay buffer, env by env and oldest first, after any dataset that is kept apart."""
    whole = data.buffer
    buffers = [whole.dataset, whole.replay] if isinstance(whole, MixedBuffer) else [whole]
    lanes = [(buffer, lane) for buffer in buffers if len(buffer) for lane in histories(buffer.state_dict())]
    return torch.cat([to_tensordict(buffer.read(lane.index)) for buffer, lane in lanes])


def read_log(source, columns, known, floats):
    """A whole table as one piece."""
    (piece,) = LogReader(source, columns, known, floats, (), math.inf).pieces()
    return piece


def sequences(agent, data, size):
    """A minibatch of replayed sequences, as the agent's loss gets it."""
    return agent.prepare(to_tensordict(next(data.buffer.minibatches(size, 1, agent.device))))


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def digest(agent):
    """A hash of the weights, targets and statistics, for where `assert_same` cannot have both agents."""
    tensors = [value for value in agent.state_dict().values() if isinstance(value, torch.Tensor)]
    assert tensors
    return hashlib.sha256(b"".join(t.cpu().numpy().tobytes() for t in tensors)).hexdigest()


def tensors_in(source, prefix=""):
    """The tensors of a module's state or of a state dict, nested ones too, by name and on the CPU."""
    state = source.state_dict() if isinstance(source, torch.nn.Module) else source
    found = {}
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            found[f"{prefix}{key}"] = value.detach().cpu()
        elif isinstance(value, Mapping):
            found |= tensors_in(value, f"{prefix}{key}.")
    return found


def first_difference(first, second):
    """Words on the first tensor of two modules or state dicts that differs in any bit, or None."""
    first, second = tensors_in(first), tensors_in(second)
    assert first, "There is no tensor to compare."
    for name in first | second:
        if name not in first or name not in second:
            return f"{name} is only in the {'first' if name in first else 'second'}."
        a, b = first[name], second[name]
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{name} is {a.dtype} {list(a.shape)} against {b.dtype} {list(b.shape)}."
        if a.numpy().tobytes() != b.numpy().tobytes():
            return f"{name} differs by up to {(a.double() - b.double()).abs().max().item():.3g}."
    return None


def assert_same(first, second):
    """Two agents, modules or state dicts agree in every bit of their weights, targets and statistics."""
    __tracebackhide__ = True
    difference = first_difference(first, second)
    assert difference is None, difference


def check_resume(make_agent, env, frames, stop, trainer_options=dict, **options):
    """A fit that stops after `stop` steps and resumes from stopped.ckpt ends as an unbroken one does.

    `make_agent` and `trainer_options` are called anew for each fit, and `options` are the data's. Returns
    the Trainers of the unbroken fit and of the resumed one.
    """

    def run(ckpt_path=None, **limit):
        return fit(make_agent(), env, frames, ckpt_path, trainer_options() | limit, **options)[1]

    whole, stopped = run(), run(max_steps=stop)
    stopped.save_checkpoint("stopped.ckpt")
    resumed = run("stopped.ckpt")
    assert first_difference(stopped.lightning_module, whole.lightning_module), "Nothing was left to learn."
    assert_same(resumed.lightning_module, whole.lightning_module)
    return whole, resumed


def python(*arguments, timeout=400, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done
