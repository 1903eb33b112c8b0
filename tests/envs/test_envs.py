import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from lightning_rl import DQN, PPO, SAC, TD3
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, data_for, fit, rows, trainer


def vector(makers, mode, bare=False):
    env = SyncVectorEnv(makers, autoreset_mode=mode)
    # A bare SyncVectorEnv is stepped env by env. The wrapper makes it use its own autoreset.
    return env if bare else VectorWrapper(env)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("truncate", [False, True])
def test_every_autoreset_mode_gives_the_same_transitions(mode, bare, truncate):
    makers = [lambda: toys.Counter(3, truncate)] * 2
    data, fitted = fit(DQN(**SMALL), lambda: vector(makers, mode, bare), 60, info_keys=["t"], **REPLAY)
    stored = rows(data)
    assert data.frames == len(stored) == 60
    assert stored["observation"].flatten().tolist() == [0, 1, 2] * 20
    assert stored["next", "observation"].flatten().tolist() == [1, 2, 3] * 20
    assert stored["next", "info", "t"].flatten().tolist() == [1, 2, 3] * 20
    assert stored["next", "truncated"].flatten().tolist() == [False, False, truncate] * 20
    assert stored["next", "terminated"].flatten().tolist() == [False, False, not truncate] * 20
    assert [fitted.callback_metrics[f"train/{key}"] for key in ("length", "return", "t")] == [3] * 3


@pytest.mark.parametrize("mode", AutoresetMode)
def test_uneven_envs_with_n_step_and_with_ppo(mode):
    makers = [lambda: toys.Counter(2), lambda: toys.Counter(5)]
    data, _ = fit(DQN(n_step=3, gamma=1, **SMALL), lambda: vector(makers, mode), 80, **REPLAY)
    stored = rows(data)
    assert torch.equal(stored["next", "reward"], stored["next", "observation"] - stored["observation"])
    data, _ = fit(PPO(**SMALL), lambda: vector(makers, mode), 60, **ROLLOUT)
    sample = data.buffer.sample(200)
    assert torch.equal(sample["next", "observation"], sample["observation"] + 1)


@pytest.mark.filterwarnings("ignore:The run ended at frame 120 before any update")
def test_n_step_rows_are_the_same_for_any_cycle():
    def stored(cycle):
        sizes = {"frames_per_cycle": cycle, "num_envs": 2, "learning_starts": 119}
        return rows(fit(DQN(n_step=3, **SMALL), "CartPole-v1", 120, **sizes)[0])

    assert (stored(2) == stored(14)).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_evaluation_is_not_biased_to_short_episodes(mode):
    makers = [lambda: toys.Counter(1), lambda: toys.Counter(10)]
    data = data_for(lambda: vector(makers, mode), 10, test_episodes=4)
    (result,) = trainer().test(DQN(), data, verbose=False)
    assert (result["test/return"], result["test/length"]) == (5.5, 5.5)


def test_an_endless_evaluation_episode_is_cut_off():
    data = data_for(lambda: toys.Counter(-1), 10, test_episodes=1, eval_max_steps=7)
    with pytest.warns(UserWarning, match="eval_max_steps=7"):
        assert trainer().test(DQN(), data, verbose=False)[0]["test/length"] == 7


def test_id_with_kwargs_and_wrappers():
    wrappers = [{"class": "TimeLimit", "max_episode_steps": 4}, gym.wrappers.FlattenObservation]
    options = {"env_kwargs": {"map_name": "8x8", "is_slippery": False}, "wrappers": wrappers}
    data, fitted = fit(DQN(**SMALL), "FrozenLake-v1", 60, **options, **REPLAY)
    assert data.spec.observation.shape == (64,)
    assert fitted.callback_metrics["train/length"] == 4


def test_native_vector_env():
    data, _ = fit(DQN(**SMALL), "CartPole-v1", 600, num_envs=8, vectorize="native")
    stored = rows(data)
    assert 600 <= data.frames == len(stored) < 608
    assert (stored["next", "reward"] == 1).all()
    assert (stored["observation"][:, 2].abs() < 0.21).all()


BOXES = [
    spaces.Box(2, 10, ()),
    spaces.Box(-3, 5, (2, 3), np.float64),
    spaces.Box(-2, 7, (2,), np.int16),
    spaces.Box(0, 1, (3,), np.float16),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Box(0, 60_000, (1,), np.uint16),
    spaces.Box(np.float32([0.1, 4]), np.float32([0.3, 4])),
]
DISCRETES = [spaces.Discrete(3, start=-1), spaces.Discrete(1), spaces.Discrete(4, start=2, dtype=np.uint8)]
OTHERS = [
    spaces.Box(0, np.inf, (2,)),
    spaces.MultiDiscrete([[2, 3], [4, 1]], np.int8, start=[[1, -1], [0, 5]]),
    spaces.MultiBinary((2, 2)),
    spaces.Dict(a=spaces.Tuple([BOXES[0], spaces.Dict({"b.c": DISCRETES[0]})]), items=BOXES[2]),
]
FITS = [(PPO, s) for s in BOXES + DISCRETES + OTHERS] + [(SAC, s) for s in BOXES + DISCRETES]
FITS += [(TD3, s) for s in BOXES] + [(DQN, s) for s in DISCRETES]


@pytest.mark.parametrize(("cls", "space"), FITS, ids=str)
def test_any_space_as_observation_and_action(cls, space):
    agent = cls(normalize_observations=True, **SMALL)
    fit(agent, lambda: toys.Any(space, space), 64, **ROLLOUT if cls.on_policy else REPLAY)
    for deterministic in (True, False):
        assert space.contains(agent.act(space.sample(), deterministic=deterministic))


def test_actions_are_stored_in_the_envs_units_from_warm_up_and_from_the_policy():
    taken = []

    class Noting(toys.Any):
        def step(self, action):
            taken.append(action.item())
            return super().step(action)

    data, _ = fit(SAC(**SMALL), lambda: Noting(spaces.Box(0, 1), spaces.Box(2, 10)), 80, **REPLAY)
    assert rows(data)["action"].flatten().tolist() == pytest.approx(taken)
    assert min(taken[:40]) < 4 < 8 < max(taken[:40])


@pytest.mark.filterwarnings("ignore:.*precision lowered")  # From its own spaces.
def test_envpool():
    pytest.importorskip("envpool", reason="needs the envpool extra")

    def run(ckpt_path=None, steps=-1):
        options = {"num_envs": 4, "vectorize": "envpool", "val_episodes": 2}
        data, fitted = fit(DQN(**SMALL), "CartPole-v1", 400, ckpt_path, {"max_steps": steps}, **options)
        fitted.save_checkpoint("a.ckpt")
        return rows(data)

    whole = run()
    assert whole["next", "terminated"].any()
    assert (whole["observation"][:, 2].abs() < 0.21).all()
    run(steps=50)
    assert (run("a.ckpt") == whole).all()


def test_by_default_an_episode_runs_to_its_own_time_limit():
    data = data_for(lambda: gym.wrappers.TimeLimit(toys.Counter(-1), 10_001), 10, test_episodes=1)
    assert trainer().test(DQN(**SMALL), data, verbose=False)[0]["test/length"] == 10_001
