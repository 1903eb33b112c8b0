"""Data that NumPy would broadcast, round or confuse is named, with its env, frame and key."""

import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper

from lightning_rl import BC, DQN, PPO, SAC, RLError
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, built, fit, rows
from tests.internals import internals
from tests.toys import Odd

UNIT, BYTES, FOUR = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(4)


def run(env, agent=None, **options):
    return fit(agent or DQN(**SMALL), env, 48, **REPLAY | options)


def second_is(space, **odd):
    """Two envs, of which the second is odd from its third step on: at frame 6."""
    made = iter([Odd(space), Odd(space, **odd)])
    return {"env": lambda: next(made, Odd(space)), "num_envs": 2}


@pytest.mark.parametrize(
    ("space", "odd", "message"),
    [
        (UNIT, {"observation": [0.5]}, r"observation has the shape \(1,\).*\(2,\)"),
        (UNIT, {"observation": np.zeros(3, np.float32)}, r"observation has the shape \(3,\)"),
        (UNIT, {"observation": 0.5}, r"observation has the shape \(\)"),
        (UNIT, {"observation": None}, "None as observation"),
        (UNIT, {"observation": [[1], [2, 3]]}, "as observation"),
        (BYTES, {"observation": [np.nan, 1]}, "NaN or infinite observation"),
        (spaces.Dict(a=UNIT), {"observation": {"b": 1}}, r"lacks a part of its space, observation\.a"),
        (UNIT, {"reward": np.ones(2)}, r"reward the shape \(2,\)"),
        (UNIT, {"reward": None}, "None as reward"),
        (UNIT, {"reward": "much"}, "'much' as reward"),
        (UNIT, {"terminated": np.ones(2, bool)}, r"terminated the shape \(2,\)"),
        (UNIT, {"truncated": {"time": True}}, "as truncated"),
        (UNIT, {"info": {"cost": np.ones(3)}}, r"info\['cost'\] the shape \(3,\)"),
        (UNIT, {"info": {"cost": "high"}}, r"'high' as info\['cost'\]"),
        (UNIT, {"info": None}, "an info that is a NoneType"),
        (UNIT, {"parts": 4}, "4 values from step"),
        (BYTES, {"observation": np.full(2, 0.75)}, r"0\.75 in observation, which is held as uint8"),
        (BYTES, {"observation": [300, 1]}, "300 in observation, which is held as uint8"),
        (BYTES, {"observation": torch.tensor([300, 1])}, r"300\.0 in observation, which is held as uint8"),
        (FOUR, {"observation": 1.5}, r"1\.5 in observation, which is held as int64"),
        (UNIT, {"terminated": 0.5}, r"0\.5 in terminated"),
    ],
)
def test_an_unusable_step(space, odd, message):
    with pytest.raises(RLError, match=f"{message}.*, in env 1 at frame 6") as caught:
        run(**second_is(space, **odd), info_keys=["cost"])
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("space", "odd", "message"),
    [
        (
            FOUR,
            {"observation": -1},
            r"-1 as observation, outside its space Discrete\(4\), in env 1 at frame 8",
        ),
        (
            spaces.Box(0, np.inf, (1,), np.float64),
            {"observation": [1.7e9]},
            "float32 skips.*env 1 at frame 8",
        ),
    ],
)
def test_a_suspect_step_trains_with_one_warning(space, odd, message):
    with pytest.warns(UserWarning, match=message) as caught:
        data, _ = run(**second_is(space, **odd), val_episodes=2)
    assert (data.frames, sum("The env gave" in str(warning.message) for warning in caught)) == (48, 1)


@pytest.mark.parametrize(
    ("space", "odd", "key", "stored"),
    [
        (UNIT, {"observation": [[5, 7]]}, ("next", "observation"), [5, 7]),
        (UNIT, {"observation": np.array([1, 0.5], object)}, ("next", "observation"), [1, 0.5]),
        (BYTES, {"observation": np.array([255.0, 3.0])}, ("next", "observation"), [255, 3]),
        (FOUR, {"observation": np.array([3])}, ("next", "observation"), 3),
        (UNIT, {"reward": np.array([2.5])}, ("next", "reward"), [2.5]),
        (UNIT, {"reward": torch.tensor(2.5)}, ("next", "reward"), [2.5]),
        (UNIT, {"terminated": 1, "truncated": None}, ("next", "terminated"), [True]),
        (UNIT, {"info": {"cost": np.array([4])}}, ("next", "info", "cost"), [4]),
    ],
)
def test_harmless_forms_are_taken_without_a_word(space, odd, key, stored):
    data, _ = run(lambda: Odd(space, **odd), info_keys=["cost"])
    assert rows(data)[key][2].tolist() == stored


def test_two_values_outside_a_discrete_space_would_look_alike():
    made = iter([Odd(FOUR, observation=5), Odd(FOUR, observation=6)])
    with pytest.raises(RLError, match=r"both 5 and 6 as observation.*Discrete\(4\), in env 1 at frame 8"):
        run(lambda: next(made), num_envs=2)
    with pytest.warns(UserWarning, match="observation holds 5, which is outside its space"):
        built(DQN(**SMALL), FOUR, FOUR).act(5)


def test_a_test_names_faults_too():
    data, trainer = run(lambda: Odd(UNIT))
    internals(data).factory._callable = lambda: Odd(UNIT, observation=[1, 2, 3])
    with pytest.raises(RLError, match=r"shape \(3,\).*in an evaluation episode"):
        trainer.test(datamodule=data, model=trainer.lightning_module)


@pytest.mark.parametrize(
    "route", [{"workers": 2}, pytest.param({"workers": 2, "asynchronous": True}, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_faults_in_workers_have_their_place(route):
    # Only the env whose first seed is the second one's is odd, wherever it runs.
    seeds = []
    run(lambda: Odd(BYTES, seen=seeds), num_envs=2)
    options = {"env_kwargs": {"space": BYTES, "seed": seeds[1], "then": "broken"}}
    with pytest.raises(RLError, match=r"'broken' as observation.*in env 1 at frame 10"):
        run(Odd, num_envs=2, **options | route)


class Reshaped(VectorWrapper):
    def __init__(self, change):
        super().__init__(gym.vector.SyncVectorEnv([toys.Counter] * 2))
        self.change = change

    def step(self, actions):
        return self.change(*self.env.step(actions))


def test_a_vector_envs_columns_are_accepted():
    data, _ = run(lambda: Reshaped(lambda o, r, a, b, i: (o, 2 * r[:, None], a[:, None], b[:, None], i)))
    assert rows(data)["next", "reward"].unique().tolist() == [2]
    assert rows(data)["next", "terminated"][:6].flatten().tolist() == [False, False, True] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, r, a, b, i: (o[0], r, a, b, i), r"observation has the shape \(1,\).*at frame 1"),
        (lambda o, r, a, b, i: (o, r.sum(), a, b, i), "one reward for 2 envs"),
        (lambda o, r, a, b, i: (o, np.ones((2, 2)), a, b, i), "one number for each of 2 envs"),
        (lambda o, r, a, b, i: (o, r, a, b, {"t": np.array(["a", "b"], object)}), r"as info\['t'\]"),
        (lambda o, r, a, b, i: (o, r, a, b, [{}, {}]), "an info that is a list"),
    ],
)
def test_a_vector_envs_unusable_step(change, message):
    with pytest.raises(RLError, match=message):
        run(lambda: Reshaped(change), info_keys=["t"])


def test_an_info_key_cannot_replace_the_return():
    data, trainer = run(lambda: Odd(UNIT, info={"return": -7.0}), agent := DQN(**SMALL), info_keys=["return"])
    (result,) = trainer.test(agent, data, verbose=False)
    assert (result["test/return"], result["test/info/return"]) == (5, -7)


def test_one_env_object_cannot_be_several_envs():
    env = gym.make("CartPole-v1")
    for make in (
        lambda: gym.Wrapper(env),
        lambda: VectorWrapper(gym.vector.SyncVectorEnv([lambda: env] * 2)),
    ):
        with pytest.raises(RLError, match="the same object"):
            run(make, num_envs=2)
    with pytest.warns(UserWarning, match="the same object for validation"):
        run(lambda: env, val_episodes=1)


def test_an_unbounded_integer_box():
    space = spaces.Box(-np.inf, np.inf, (1,), np.int32)
    with pytest.raises(RLError, match=r"bounded actions.*Box\(-inf, inf"):
        run(lambda: toys.Any(UNIT, space), SAC(**SMALL))
    data, _ = fit(PPO(**SMALL), lambda: toys.Any(UNIT, space), 32, **ROLLOUT)
    assert data.buffer.sample(99)["action"].abs().max() < 10


def test_a_run_without_an_update_says_so():
    with pytest.warns(UserWarning, match="ended at frame 48 before any update"):
        run("CartPole-v1", updates_per_frame=0.01)
    with pytest.warns(UserWarning, match="ended at frame 4 before any update"):
        fit(PPO(), "CartPole-v1", 4)


class Reach(toys.Any):
    def __init__(self, reward):
        super().__init__(spaces.Dict(achieved_goal=UNIT, desired_goal=UNIT), UNIT)
        self.compute_reward = reward


@pytest.mark.parametrize(
    "reward",
    [
        lambda a, d, _: -float(np.linalg.norm(a - d)),
        lambda a, d, _: -np.hypot(a[0] - d[0], a[1] - d[1]),
        lambda a, d, _: -np.linalg.norm(a - d, axis=1),
        lambda a, d, _: -np.linalg.norm(a - d, axis=-1, keepdims=True),
    ],
    ids=["one goal", "indexed", "batches only", "column"],
)
def test_hindsight_gives_each_row_its_own_reward(reward):
    data, _ = run(lambda: Reach(reward), SAC(**SMALL), hindsight=1.0, batch_size=2)
    for size in (2, 16):
        (batch,) = data.buffer.minibatches(size, 1, torch.device("cpu"))
        achieved, desired = (batch["next", "observation", key] for key in ("achieved_goal", "desired_goal"))
        torch.testing.assert_close(batch["next", "reward"][:, 0], -(achieved - desired).norm(dim=-1))


@pytest.mark.parametrize(
    ("reward", "message"),
    [(lambda a, d, info: info["distance"], "empty info.*distance"), (lambda a, d, _: np.nan, "NaN")],
)
def test_a_goal_reward_that_cannot_be_used(reward, message):
    with pytest.raises(RLError, match=f"hindsight: compute_reward.*{message}"):
        run(lambda: Reach(reward), SAC(**SMALL), hindsight=1.0)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"action_repeat": 2}, "action_repeat"),
        ({"wrappers": ["NormalizeReward"]}, "NormalizeReward"),
        (
            {"postproc": [lambda chunk: chunk.set(("next", "reward"), chunk["next", "reward"] * 2)]},
            "postproc",
        ),
    ],
)
def test_hindsight_does_not_mix_two_kinds_of_reward(options, name):
    with pytest.raises(RLError, match=f"hindsight takes rewards.*{name}"):
        run(lambda: Reach(lambda a, d, _: 1.0), SAC(**SMALL), hindsight=1.0, **options)


def learn(env=lambda: Odd(UNIT), mask=None, **change):
    episode = {"observations": np.zeros((7, 2)), "actions": [0, 1] * 3, "rewards": np.ones(6)}
    episode |= {
        "terminations": np.arange(6) == 5,
        "truncations": np.zeros(6),
        "infos": {"legal": np.ones((7, 2))},
    }
    dataset = [types.SimpleNamespace(**episode), types.SimpleNamespace(**episode | change)]
    return fit(BC(**SMALL), env, 4, dataset=dataset, action_mask=mask, batch_size=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [0, 1, 4] * 2}, r"4 as action, outside its space Discrete\(2\), in episode 1 at step 2"),
        ({"actions": [0, 0.5] * 3}, r"0\.5 in action.*in episode 1 at step 1"),
        ({"actions": [0, 1]}, r"action has the shape \(2,\).*in episode 1"),
        ({"rewards": [1, 1, 1, np.nan, 1, 1]}, "NaN or infinite reward, in episode 1 at step 3"),
        ({"observations": np.zeros((6, 2))}, r"observation has the shape \(6, 2\).*\(7, 2\), in episode 1"),
        ({"terminations": ["no"] * 6}, "as terminated"),
    ],
)
def test_an_unusable_dataset(change, message):
    with pytest.raises(RLError, match=f"The dataset gave.*{message}"):
        learn(**change)


def test_an_action_that_cannot_have_been_taken():
    with pytest.raises(RLError, match="action_mask forbids, in episode 1 at step 1"):
        learn(mask="legal", infos={"legal": np.array([[1, 0]] * 7)})
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        learn(actions=[0.0, 1.0] * 3, mask="legal")
