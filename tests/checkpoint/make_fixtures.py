"""Writes a checkpoint in the present format for each case that has none. Old ones stay for good.

Run it as `python -m tests.checkpoint.make_fixtures`.
"""

import functools
import json
import pathlib

import torch
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import TimeLimit

import lightning_rl as rl
from lightning_rl.checkpoint.format import VERSION
from tests.entities.toys import Shelf
from tests.helpers import AGENTS, REPLAY, fit, tiny

FOLDER = pathlib.Path(__file__).with_name("fixtures")


def every_kind(**options):
    """A run that names a class of each kind. `v1-module-paths.ckpt` is this one by its modules' paths."""
    agent = rl.SAC(
        network=functools.partial(rl.MLP, hidden=[4], activation=torch.nn.Tanh),
        critic_network=functools.partial(rl.SimBa, width=2),
        encoders={"observation": functools.partial(rl.MLPEncoder, hidden=[4])},
        memory=functools.partial(rl.GRU, features=2),
        critic_head=functools.partial(rl.Quantiles, quantiles=3),
        optimizer=torch.optim.AdamW,
        lr={"start": 1e-3},
        **options,
    )
    data = {"wrappers": [functools.partial(TimeLimit, max_episode_steps=20)], "postproc": [rl.ClipReward]}
    return agent, PendulumEnv, REPLAY | data | {"roles": rl.Roles(learner=rl.Role(threads=1))}


CASES = {name: functools.partial(tiny, name, normalize_observations=True) for name in AGENTS}
CASES["public-names"] = lambda: every_kind(extensions=[rl.RND(hidden=[4], features=2), rl.CorrelatedNoise])
TINY, SETS = {"hidden": [4]}, {"shelf": {"class": "SetAttention", "features": 4, "layers": 1, "heads": 2}}
CASES["FlowPolicy"] = lambda: (
    rl.BC(actor=rl.FlowPolicy(4), **TINY),
    "Pendulum-v1",
    REPLAY | {"offline": False},
)
CASES["QChunking"] = lambda: (rl.QChunking(actor=rl.FlowPolicy(2), **TINY), "Pendulum-v1", REPLAY)
CASES["sets"] = lambda: (rl.DQN(encoders=SETS, **TINY), Shelf, REPLAY | {"choose_from": "shelf"})


def write(path, agent, env, sizes):
    data, trainer = fit(agent, env, 64, **sizes)
    trainer.save_checkpoint(path)
    if env is Shelf:  # Rows hold sets padded, and `act` takes them as the env gives them.
        items = [{"value": [value], "colour": 1} for value in (0.1, -0.9, 0.5, 0.9)]
        observations = [{"shelf": items[:count], "sign": [1.0]} for count in (2, 3, 4)]
    else:
        observations = data.buffer.sample(3)["observation"].tolist()
    pairs = [[observation, agent.act(observation, state={}).tolist()] for observation in observations]
    path.with_suffix(".json").write_text(json.dumps(pairs) + "\n")


if __name__ == "__main__":
    for name, case in CASES.items():
        if not (path := FOLDER / f"v{VERSION}-{name}.ckpt").exists():
            write(path, *case())
