import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv

from lightning_rl import PPO, SAC, RLDataModule, collect_dataset
from tests import toys
from tests.helpers import REPLAY, SMALL, fit, trainer

minari = pytest.importorskip("minari")


@pytest.fixture(autouse=True)
def own_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


class Shifted(gym.ObservationWrapper):
    def __init__(self, env, by):
        super().__init__(env)
        self.by, self.observation_space = by, gym.spaces.Box(-99, 99, (3,))

    def observation(self, observation):
        return observation + self.by


def heavy(g):
    env = gym.make("Pendulum-v1")
    env.unwrapped.g = g
    return Shifted(env, 5)


WRAPPERS = [{"class": f"{__name__}.Shifted", "by": by} for by in (1, 2)]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("Pendulum-v1", {}),
        (
            "Pendulum-v1",
            {"action_repeat": 2, "wrappers": [*WRAPPERS, {"class": "TimeLimit", "max_episode_steps": 7}]},
        ),
        (PendulumEnv, {"wrappers": [{"class": "TimeLimit", "max_episode_steps": 5}]}),
        (heavy, {"wrappers": WRAPPERS}),
    ],
)
def test_minari_recovers_the_env_that_gave_the_episodes(env, options):
    fit(SAC(**SMALL), env, 44, env_kwargs={"g": 3.0}, **REPLAY | options)[1].save_checkpoint("a.ckpt")
    collect_dataset("a.ckpt", "swing-v0", episodes=1, env=env if env is heavy else None)
    dataset = minari.load_dataset("swing-v0")
    (episode,), recovered = dataset, dataset.recover_environment()
    (about,) = dataset.storage.get_episode_metadata([0])
    recovered.reset(seed=int(about["seed"]))
    observations, rewards, _, truncations, _ = zip(*map(recovered.step, episode.actions), strict=True)
    assert np.array_equal(observations, episode.observations[1:])
    assert np.array_equal(rewards, episode.rewards)
    assert np.array_equal(truncations, episode.truncations)


class ShiftedData(RLDataModule):
    def __init__(self, env, **kwargs):
        super().__init__(env, wrappers=[{"class": Shifted, "by": 50}], **kwargs)


def test_the_wrappers_that_a_data_modules_subclass_adds_are_applied():
    data = ShiftedData("Pendulum-v1", total_frames=44, val_episodes=0, **REPLAY)
    (fitted := trainer()).fit(SAC(**SMALL), data)
    fitted.save_checkpoint("a.ckpt")
    (episode,) = collect_dataset("a.ckpt", "swing-v0", episodes=1, max_steps=2)
    assert episode.observations.min() > 40


def test_an_env_that_cannot_be_described_is_named_and_its_episodes_are_kept():
    fit(SAC(**SMALL), "Pendulum-v1", 44, **REPLAY)[1].save_checkpoint("a.ckpt")
    with pytest.warns(UserWarning, match="not be able to recover.*lambda"):
        dataset = collect_dataset("a.ckpt", "swing-v0", episodes=1, env=lambda: heavy(3.0))
    assert (dataset.total_steps, dataset.env_spec) == (200, None)


class Charged(toys.Counter):
    def __init__(self, api_key=None):
        super().__init__()

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": 2.0, "note": "text"} if self.t == 2 else {}


def test_a_dataset_holds_the_numbers_in_info_and_no_credential(monkeypatch):
    options = {"env_kwargs": {"api_key": "k-1618033988"}, "frames_per_cycle": 8, "batch_size": 8}
    fit(PPO(**SMALL), Charged, 8, **options)[1].save_checkpoint("a.ckpt")
    monkeypatch.setenv("LIGHTNING_RL_DATA_ENV_KWARGS_API_KEY", "k-1618033988")
    (episode,) = dataset = collect_dataset("a.ckpt", "charged-v0", episodes=1)
    assert {key: values.tolist() for key, values in episode.infos.items()} == {"cost": [0, 0, 2, 0]}
    assert dataset.env_spec.kwargs == {"api_key": "$LIGHTNING_RL_ENV_KWARGS_API_KEY"}
