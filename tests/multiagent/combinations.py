"""Several agents with the other features: a run trains, is stopped, resumes, tests, acts and exports."""

import pathlib

from lightning_rl import RLModule, export
from tests.helpers import first_difference, tiny
from tests.integration.matrix import resume_halfway
from tests.internals import pool_of
from tests.multiagent.games import Crowd, Nim

MEMORY = {"memory": {"class": "GRU", "features": 4}, "sequence_length": 2, "burn_in": 1}
NORMAL = {"normalize_observations": True, "normalize_rewards": True}
CENTRAL = {"central_critic": True, "agent_index": True}
RND = {"class": "RND", "hidden": [4], "features": 4}
PARTS = [RND, {"class": "Lagrangian", "limit": 1, "rate": 1}, {"class": "PeriodicReset", "every": 4}]
MIXED, XO = {"env": Crowd, "env_kwargs": {"continuous": True}}, {"env": Nim, "env_kwargs": {"names": "xo"}}
POOL = {"env": Nim, "self_play": {"pool": 3, "every": 20}}
IMAGE = {"image": {"class": "MLPEncoder", "hidden": [4]}}
#: The agent, its arguments, and the data's. `ranks` and `export` are for `check`.
CASES = {
    "mappo": (
        "PPO",
        CENTRAL | NORMAL | MEMORY | {"extensions": PARTS, "target_kl": 1.0},
        MIXED | {"export": True},
    ),
    "qmix": (
        "DQN",
        NORMAL | MEMORY | {"extensions": ["QMIX"], "n_step": 2},
        {"env": Crowd, "priority_alpha": 0.6},
    ),
    "self-play": ("DQN", {"n_step": 3, "agent_index": True} | MEMORY | NORMAL, POOL),
    "sac": (
        "SAC",
        CENTRAL | NORMAL | {"extensions": PARTS, "share_encoder": True},
        MIXED | {"buffer_dir": "replay"},
    ),
    "unlike-players": ("SAC", CENTRAL | NORMAL, XO | {"priority_alpha": 0.6, "export": True}),
    "fixed-players": ("PQN", {}, {"env": Crowd, "players": {"pilot": "random", "scout_1": "random"}}),
    "noise-and-shift": (
        "TD3",
        MEMORY | {"extensions": ["CorrelatedNoise", "RandomShift", RND], "encoders": IMAGE},
        MIXED | {"players": {"scout": "random"}},
    ),
    "parallel-self-play": ("PPO", MEMORY, MIXED | {"self_play": True}),
    "workers": ("PPO", CENTRAL | NORMAL | MEMORY, POOL | {"workers": 2}),
    "asynchronous": ("PPO", CENTRAL | MEMORY, POOL | {"asynchronous": True}),
    "asynchronous-replay": ("DQN", {"extensions": ["VDN"]}, {"env": Crowd, "asynchronous": True}),
    "ranks": ("PPO", CENTRAL | NORMAL | {"extensions": PARTS[::2]}, XO | {"ranks": 2}),
    "ranks-replay": ("DQN", NORMAL | {"extensions": ["QMIX"]}, {"env": Crowd, "ranks": 2, "workers": 1}),
    "compiled": ("PPO", CENTRAL | NORMAL | MEMORY | {"compile": True}, POOL),
    "compiled-qmix": (
        "DQN",
        {"extensions": ["QMIX", RND], "compile": True},
        {"env": Crowd, "priority_alpha": 0.6},
    ),
}


def check(case, on_device=None, **placement):
    name, options, data = CASES[case]
    data = data | placement | {"num_envs": 2, "val_episodes": 2, "test_episodes": 4, "frames_per_epoch": 64}
    env, ranks, exports = data.pop("env"), data.pop("ranks", 1), data.pop("export", False)
    if env is Crowd and "players" not in data:
        options = options | {"encoders": IMAGE}
    whole, trainer = resume_halfway(
        lambda: tiny(name, **options)[0], env, ranks, on_device, **tiny(name)[2] | data
    )
    agent, module = trainer.lightning_module, trainer.datamodule
    if pool := pool_of(module):
        assert pool.rating == pool_of(whole.datamodule).rating == trainer.strategy.broadcast(pool.rating)
    assert 1 <= trainer.test(agent, module, verbose=False)[0]["test/length"] <= 8  # No game lasts longer.
    half = RLModule.load_from_checkpoint("half.ckpt")
    for ours, theirs in zip(agent.role_agents, half.role_agents, strict=True):
        assert first_difference(ours.actor, theirs.actor)
    game = env(**data.get("env_kwargs", {}))
    if (first := game.reset(seed=0)) is None:
        game.step(half.act(game.last()[0], player=game.agent_selection, state={}))
    elif "players" not in data:
        game.step(
            half.act(first[0], action_mask={a: i.get("action_mask") for a, i in first[1].items()}, state={})
        )
    if exports and not on_device:
        written = export("half.ckpt", "policy.pt2", values=True)
        assert {*written} == {*pathlib.Path().glob("*.pt2")}  # Each graph has been compared with `act`.
        assert {path.name for path in pathlib.Path().glob("*.pt2")} == {
            f"policy.{r}.pt2" for r in half.role_team.members
        }
