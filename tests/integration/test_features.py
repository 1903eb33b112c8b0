"""For each feature, a small env that an agent solves with it and not without."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torch import nn

from lightning_rl import DQN, PPO, SAC, TD3, MLPEncoder, RLError
from lightning_rl.core.fields import to_tensordict
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, fit, mostly_slow, rows, score, tiny, weights

LR = {"start": 1e-2, "end": 1e-3}


def learner(name, **options):
    options |= {"temperature": 0.1} if name == "SAC" else {}
    agent, _, sizes = tiny(name, **{"lr": LR} | options)
    return agent, sizes | {"batch_size": 32, "test_episodes": 60}


@pytest.mark.parametrize(
    ("name", "memory"),
    mostly_slow(
        [("PPO", "GRU"), ("PPO", "LSTM"), ("PPO", "Attention"), ("DQN", "GRU"), ("SAC", "LSTM")],
        [("PPO", "GRU"), ("DQN", "GRU")],
    ),
)
def test_memory(name, memory):
    def result(**options):
        agent, sizes = learner(name, sequence_length=4, burn_in=2, gamma=0.9, **options)
        return agent, score(agent, toys.Cue, 3200 if name == "PPO" else 900, **sizes)

    agent, remembering = result(memory={"class": memory, "features": 16})
    assert remembering == 1
    assert result()[1] < 0.7
    for sign in (-1, 1):
        state = {}
        assert [agent.act([x], state=state) for x in (sign, 0.1, 0.2)][-1] == (sign > 0)
    with pytest.raises(RLError, match="this agent has a memory"):
        agent.act([1])


class Counting(nn.Module):
    size = state_size = 1

    def __init__(self, in_features):
        super().__init__()

    def forward(self, x, state):
        return state + 1, state + 1


class TwoThenThree(toys.Counter):
    def reset(self, **kwargs):
        self.length = 5 - self.length
        return super().reset(**kwargs)


def test_the_state_resets_when_acting_and_in_the_loss():
    seen = []

    class Watched(PPO):
        def loss(self, batch):
            seen.append(batch["features"][:, -1].tolist())
            return super().loss(batch)

    data, _ = fit(Watched(memory=Counting, sequence_length=5), TwoThenThree, 5, frames_per_cycle=5, passes=1)
    assert (data.buffer._rows[("state",)] + 1).flatten().tolist() == seen[0] == [1, 2, 1, 2, 3]


@pytest.mark.parametrize("n_step", [1, 3])
def test_replayed_sequences_rebuild_the_state_of_each_row_and_of_its_successor(n_step):
    agent = DQN(memory=Counting, sequence_length=4, burn_in=2, n_step=n_step, **SMALL)
    data, _ = fit(agent, lambda: toys.Counter(11), 100, buffer_size=45, **REPLAY)
    batch = agent.prepare(to_tensordict(next(data.buffer.minibatches(800, 1, agent.device))))
    batch = batch[batch["weight"].flatten() > 0]
    assert len(batch["observation"].unique()) == 11
    for step in (batch, batch["next"]):
        assert torch.equal(step["features"][:, -1:], step["observation"] + 1)


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC"])
@pytest.mark.parametrize("where", ["info", "observation"])
def test_masks(name, where):
    agent, sizes = learner(name)
    # The env raises on an illegal action: in warm-up, exploration and evaluation alike.
    assert score(agent, lambda: toys.Masked(where), 1200, action_mask="legal", **sizes) > 1.9
    legal = np.int8([1, 1, 0, 0])
    given = ({"t": 0, "legal": legal}, None) if where == "observation" else (0, legal)
    assert {agent.act(given[0], action_mask=given[1], deterministic=False) for _ in range(50)} <= {10, 11}
    with pytest.raises(AssertionError, match="illegal"):
        fit(learner(name)[0], lambda: toys.Masked(where), 200, **sizes)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_masks_from_a_vector_envs_info(mode):
    def make():
        return VectorWrapper(SyncVectorEnv([toys.Masked] * 2, autoreset_mode=mode))

    stored = rows(fit(DQN(**SMALL), make, 80, action_mask="legal", **REPLAY)[0])
    assert stored["action_mask"].gather(1, stored["action"][:, None] - 10).all()
    assert torch.equal(stored["next", "action_mask"].any(1), ~stored["next", "terminated"][:, 0])


def test_no_legal_action_is_an_error_unless_terminal():
    class Stuck(toys.Masked):
        def step(self, action):
            observation, reward, *_, info = super().step(action)
            return observation, reward, False, False, info

    with pytest.raises(RLError, match="no legal action that is not terminal, in env 0 at frame 2"):
        fit(DQN(**SMALL), Stuck, 80, action_mask="legal", **REPLAY)


@pytest.mark.slow
def test_hindsight():
    def success(share):
        agent = DQN(hidden=[128], lr=3e-3, gamma=0.9, target_every=40, epsilon=0.2)
        sizes = {"num_envs": 8, "frames_per_cycle": 8, "updates_per_frame": 0.25, "batch_size": 128}
        options = {"hindsight": share, "info_keys": ["is_success"], "test_episodes": 50}
        data, trainer = fit(agent, toys.Bits, 10_000, **options, **sizes)
        return trainer.test(agent, data, verbose=False)[0]["test/is_success"]

    assert success(0.8) > 0.8 > 0.3 > success(0)


def test_hindsight_goals_come_from_later_in_the_same_episode():
    class Line(toys.Bits):
        def reset(self, **kwargs):
            self.state, self.goal, self.t = (getattr(self, "state", np.zeros(1)) + 100, np.zeros(1), 0)
            return self.observe(), {}

        def step(self, action):
            self.state, self.t = self.state + 1, self.t + 1
            return self.observe(), -1.0, False, self.t == 5, {}

    data, _ = fit(DQN(**SMALL), lambda: Line(1), 63, hindsight=1.0, buffer_size=42, **REPLAY)
    batch = to_tensordict(next(data.buffer.minibatches(2000, 1, torch.device("cpu"))))
    ahead = batch["observation", "desired_goal"] - batch["next", "observation", "achieved_goal"]
    assert ahead.unique().tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(batch["next", "reward"] == 0, ahead == 0)
    assert torch.equal(batch["next", "terminated"], ahead == 0)


class Rare(toys.Match):
    """One state in a hundred has the opposite best action."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = getattr(self, "count", 0) + 1
        self.sign = 1 if self.count % 100 == 0 else -1
        return self.observe(), {}


def test_priorities():
    def error(alpha):
        agent = DQN(hidden=[], optimizer="SGD", lr=0.1, epsilon=1)
        sizes = {"batch_size": 16, "updates_per_frame": 0.5, "frames_per_cycle": 100}
        fit(agent, Rare, 1000, priority_alpha=alpha, priority_beta=0, **sizes)
        values = agent.actor({"observation": torch.ones(1, 1)}).logits[0]
        return (values - torch.tensor([0, 1])).abs().max()

    assert error(1.0) < 0.15 < error(0.0)


@pytest.mark.parametrize(
    ("name", "share"),
    mostly_slow([("PPO", True), ("DQN", False), ("SAC", True), ("TD3", False)], [("PPO", True)]),
)
def test_pixels(name, share):
    def result(**options):
        # A deterministic actor that outruns its critic saturates at a bound, and stays there.
        options |= {"actor_every": 5, "hidden": [32, 32]} if name == "TD3" else {}
        agent, sizes = learner(name, lr=3e-3, **options)
        sizes |= {} if agent.on_policy else {"learning_starts": 300}
        return score(agent, lambda: toys.Picture(continuous=name == "TD3"), 800, **sizes)

    assert result(share_encoder=share, encoders={"image": {"class": "NatureCNN", "features": 16}}) > 0.8
    assert result(actor_keys=["extra"]) < 0.7


def test_a_privileged_critic_and_a_replaced_encoder():
    agent = PPO(actor_keys=["extra.0"], encoders={"image": MLPEncoder}, **SMALL)
    data, _ = fit(agent, toys.Picture, 32, **ROLLOUT)
    batch = data.buffer.sample(8)
    other = batch.clone().set(("observation", "image"), 255 - batch["observation", "image"])
    assert batch["observation", "image"].dtype == torch.uint8
    assert torch.equal(agent.actor(batch).logits, agent.actor(other).logits)
    assert not torch.equal(agent.critic(batch), agent.critic(other))


def test_ppo_learns_mixed_actions():
    class Mixed(toys.Match):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Dict(gear=spaces.MultiDiscrete([2, 3]), push=spaces.Box(0, 4))

        def score(self, action):
            gears = action["gear"] == [self.sign > 0, 2]
            return gears.sum() - abs(action["push"][0] - 2 - self.sign)

    agent, sizes = learner("PPO", log_std=-1)
    assert score(agent, Mixed, 3200, **sizes) > 1.7


@pytest.mark.parametrize("cls", [SAC, TD3, DQN])
def test_storage_does_not_change_what_is_learnt(cls, tmp_path):
    def make():
        picture = toys.Picture((6, 6), continuous=cls is not DQN)
        image = gym.wrappers.TransformObservation(
            picture, lambda o: o["image"], picture.observation_space["image"]
        )
        return gym.wrappers.FrameStackObservation(image, 3)

    def learnt(**options):
        agent = cls(n_step=2, encoders={"observation": MLPEncoder}, **SMALL)
        fit(agent, make, 100, num_envs=2, buffer_size=50, priority_alpha=0.5, **REPLAY, **options)
        return weights(agent)

    assert torch.equal(learnt(), learnt(compact_images=True, buffer_dir=str(tmp_path)))
