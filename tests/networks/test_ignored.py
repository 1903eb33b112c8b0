"""A choice about networks takes effect, or a new run refuses it."""

import gymnasium as gym
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from lightning_rl import DQN, PPO, PQN, RND, RLError
from tests.helpers import SMALL, fit

WIDE = {"class": "MLP", "hidden": [12]}


def arm():
    half = spaces.Box(-10, 10, (2,))
    space = spaces.Dict(arm=spaces.Dict(angle=half, place=half))
    env = gym.make("CartPole-v1")
    return TransformObservation(env, lambda x: {"arm": {"angle": x[2:], "place": x[:2]}}, space)


@pytest.mark.parametrize("agent", [DQN, PQN])
@pytest.mark.parametrize(("name", "value"), [("critic_network", WIDE), ("critic_keys", ["observation"])])
def test_an_agent_without_a_critic_refuses_its_arguments(agent, name, value):
    with pytest.raises(RLError, match=f"{name} does not apply to {agent.__name__}"):
        fit(agent(**SMALL, **{name: value}), "CartPole-v1", 64)


def test_critic_keys_may_serve_an_extension_alone():
    agent = DQN(**SMALL, critic_keys=["observation"], extensions=[RND()])
    fit(agent, "CartPole-v1", 64, learning_starts=32)
    assert agent.frames == 64


def test_a_run_that_is_under_way_goes_on():
    fit(DQN(**SMALL), "CartPole-v1", 64, learning_starts=32)[1].save_checkpoint("a.ckpt")
    agent = DQN(**SMALL, critic_network=WIDE)
    fit(agent, "CartPole-v1", 128, "a.ckpt", learning_starts=32, max_lag=4)
    assert agent.frames == 128


def test_an_encoder_that_a_later_key_covers_is_refused():
    def encoders(*keys):
        return PPO(**SMALL, encoders={key: {"class": "MLPEncoder"} for key in keys})

    with pytest.raises(RLError, match=r"a later key covers all of arm\.angle"):
        fit(encoders("arm.angle", "arm"), arm, 64)
    assert fit(encoders("arm", "arm.angle"), arm, 64)[0].frames == 64
