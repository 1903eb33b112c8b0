import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl import PPO, RLError, best_episodes
from tests.helpers import data_for, ready, trainer


class Dice(gym.Env):
    """Pays the action, 0 to 3, plus a bonus that the seed decides."""

    observation_space, action_space = gym.spaces.Box(0, 100, (1,)), gym.spaces.Discrete(4)

    def __init__(self, seeded=True):
        self.seeded = seeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.bonus = self.np_random.uniform(0, 100)
        return np.float32([self.bonus / 1e6]), {}

    def step(self, action):
        return (
            np.zeros(1, np.float32),
            self.bonus + action,
            True,
            False,
            {"face": action, "bonus": self.bonus},
        )


def result_of_test(**options):
    data = data_for(Dice, 64, test_episodes=400, num_envs=7, info_keys=["face", "bonus"], **options)
    return trainer().test(ready(PPO(), Dice), data, verbose=False)[0]


def test_the_best_of_three_even_throws_has_its_known_mean():
    found, plain = result_of_test(best_of=3), result_of_test()
    # E[max] = 3 - (1 + 8 + 27) / 64, with a standard error of 0.04.
    assert found["test/best/face"] == pytest.approx(3 - 36 / 64, abs=0.13)
    assert found["test/best/bonus"] == found["test/bonus"]
    assert found["test/best/return"] == pytest.approx(found["test/best/face"] + found["test/bonus"])
    assert found["test/best/return_low"] < found["test/best/return"]
    assert plain == {name: value for name, value in found.items() if "/best/" not in name}


def test_an_env_that_ignores_its_seed_is_refused():
    with pytest.raises(RLError, match="best_of compares episodes that start alike"):
        result_of_test(best_of=2, env_kwargs={"seeded": False})


def test_from_python_the_best_episode_is_returned_and_a_seed_repeats_it():
    agent, state = ready(PPO(), Dice), torch.get_rng_state()
    (episode,) = best_episodes(agent, env := Dice(), 40, seed=5)
    assert episode["action"].tolist() == [3] and torch.equal(state, torch.get_rng_state())
    env.reset(seed=5)
    assert episode["next", "reward"].item() == pytest.approx(env.step(3)[1])
    few = [[best_episodes(agent, Dice, 1, seed=seed)[0]["action"].item() for seed in range(8)] for _ in "ab"]
    assert few[0] == few[1] and len({*few[0]}) > 1


def test_the_actions_that_are_returned_earn_the_same_again():
    agent, env = ready(PPO(log_std=2.0), "MountainCarContinuous-v0"), gym.make("MountainCarContinuous-v0")
    with pytest.warns(UserWarning, match="cut off"):
        (episode,) = best_episodes(agent, "MountainCarContinuous-v0", 2, seed=1, max_steps=10)
    env.reset(seed=1)
    rewards = [env.step(action.numpy())[1] for action in episode["action"]]
    assert episode["next", "reward"][:, 0].tolist() == pytest.approx(rewards)


@pytest.mark.parametrize("given", [{"seed": -1}, {"max_steps": 0}])
def test_bad_numbers_are_named(given):
    with pytest.raises(RLError, match=next(iter(given))):
        best_episodes(ready(PPO(), Dice), Dice, 2, **given)
