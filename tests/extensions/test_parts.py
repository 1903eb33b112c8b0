"""Each shipped extension against numbers, or on an env whose right action is known."""

import functools
import types

import lightning as L
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from tensordict import TensorDict

from lightning_rl import (
    DQN,
    GRPO,
    PPO,
    RND,
    SAC,
    TD3,
    CorrelatedNoise,
    Cycle,
    Imitation,
    Lagrangian,
    PeriodicReset,
    RandomShift,
    Ranks,
    RLDataModule,
    RLError,
)
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, assert_same, built, fit, rows, score, trained, weights


def test_rnd_pays_for_the_unseen_whatever_the_normalisers():
    agent = PPO(extensions=[rnd := RND(scale=1, lr=1e-2)], normalize_observations=True, **SMALL)
    data, _ = fit(agent, toys.Counter, 640, **ROLLOUT)
    batch = data.buffer.sample(2)
    batch["next", "observation"], batch["next", "reward"] = torch.tensor([[2.0], [9.0]]), torch.zeros(2, 1)
    seen, unseen = rnd.reward(rnd.rows(batch)).flatten().tolist()
    assert seen < 0 and unseen > 1
    first = built(PPO(extensions=[RND()], **SMALL), spaces.Box(0, 1), spaces.Discrete(2)).extensions[0]
    assert not any(parameter.requires_grad for parameter in first.random.parameters())


@pytest.mark.parametrize("shape", [(6, 7), (2, 6, 7), (6, 7, 3), (2, 6, 7, 3)])
@pytest.mark.parametrize("batch", [(400,), (400, 2)])
def test_a_shift_is_a_crop_of_the_image_with_its_edge_repeated(shape, batch):
    built(DQN(extensions=[part := RandomShift(1)]), spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    torch.manual_seed(0)
    image = np.random.default_rng(0).integers(256, size=(*batch[1:], *shape), dtype=np.uint8)
    images = torch.from_numpy(image).expand(400, *image.shape)
    moved = part.on_minibatch(TensorDict(observation=images, next={"observation": images}, batch_size=batch))
    tail = (slice(None),) * (shape[-1] == 3)
    padded = np.pad(
        image, [(0, 0)] * (image.ndim - 2 - len(tail)) + [(1, 1)] * 2 + [(0, 0)] * len(tail), "edge"
    )
    crops = {
        padded[(..., slice(y, y + 6), slice(x, x + 7), *tail)].tobytes() for y in range(3) for x in range(3)
    }
    for key in ("observation", ("next", "observation")):
        assert {one.numpy().tobytes() for one in moved[key]} == crops
    assert not torch.equal(moved["observation"], moved["next", "observation"])


def test_a_reset_shrinks_and_perturbs_weights_and_targets_and_restarts_the_optimizer():
    class Watch(L.Callback):
        def on_train_batch_start(self, trainer, agent, *_):
            if agent.frames == 56:  # The next cycle has updates 9 and 10.
                self.before = weights(agent.critic), weights(agent.target), weights(agent.actor)
                fresh = agent.fresh_parameters(10)
                self.fresh = torch.cat([v.flatten() for k, v in fresh.items() if k.startswith("critic.")])

    agent = SAC(extensions=[PeriodicReset(every=10, keep=0.25)], lr=0, tau=0, **SMALL)
    agent.build_networks(RLDataModule("Pendulum-v1", total_frames=9)).actor.requires_grad_(False)
    agent.target.network.body.layers[0].bias.add_(1)
    _, trainer = fit(agent, "Pendulum-v1", 84, None, {"callbacks": [watch := Watch()]}, **REPLAY)
    # Update 20 is too near the end, 22.
    assert not torch.allclose(watch.fresh, watch.before[0], atol=0.05)
    for part, before in zip((agent.critic, agent.target), watch.before, strict=False):
        assert torch.allclose(weights(part), 0.25 * before + 0.75 * watch.fresh, atol=1e-6)
    assert torch.equal(weights(agent.actor), watch.before[2])
    steps = [{state["step"].item() for state in o.state.values()} for o in trainer.optimizers]
    assert steps == [{12}, {22}]


@pytest.mark.parametrize("cls", [DQN, GRPO])
def test_a_reset_leaves_the_copy_of_the_first_policy_alone(cls):
    options, sizes = ({"anchor": 100}, REPLAY) if cls is DQN else ({"kl_coef": 0.1}, {"group_size": 2})
    agent = cls(extensions=[PeriodicReset(every=1, keep=0)], lr=0, **options, **SMALL)
    first = weights(agent.build_networks(RLDataModule("CartPole-v1", total_frames=9)).actor)
    fit(agent, "CartPole-v1", 150, num_envs=2, **sizes)
    assert not torch.equal(weights(agent.actor), first)
    assert torch.equal(weights(agent.extensions[1].first_actor if cls is DQN else agent.reference), first)


@pytest.mark.parametrize("cls", [TD3, PPO])
def test_noise_is_standard_normal_correlated_and_new_in_each_episode(cls):
    options = {"exploration_noise": 0.1} if cls is TD3 else {"log_std": float(np.log(0.1))}
    agent, sizes = cls(extensions=[CorrelatedNoise(0.8)], lr=0, **options, **SMALL), {"num_envs": 100}
    sizes |= {"frames_per_cycle": 6000, "batch_size": 6000} | (
        {"passes": 1} if cls.on_policy else {"learning_starts": 0, "updates_per_frame": 2e-4}
    )
    data, _ = fit(agent, functools.partial(toys.Counter, 3, continuous=True), 6000, **sizes)
    stored = data.buffer._rows if cls.on_policy else {(key,): value for key, value in rows(data).items()}
    noise = ((stored["action",] - agent(stored["observation",]).detach()) / 0.1).view(-1, 3).numpy()
    assert np.allclose(noise.std(0), 1, atol=0.06)
    assert np.allclose(np.corrcoef(noise.T)[0], [1, 0.8, 0.64], atol=0.05)
    assert abs(np.corrcoef(noise[:-1, 2], noise[1:, 0])[0, 1]) < 0.08
    assert agent.act([0.0]) == agent.act([0.0])
    agent.act([0.0], deterministic=False, state=(state := {}))
    assert state["exploration"].shape == (1, 2)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=1, max_size=20), st.integers(1, 7))
def test_episode_costs_are_the_same_for_any_chunking(steps, size):
    (step,) = Lagrangian("c").postproc()
    for start in range(0, len(steps), size):
        cost, done = (
            torch.tensor(column)[None, :, None] for column in zip(*steps[start : start + size], strict=True)
        )
        step(TensorDict(next={"info": {"c": cost.float()}, "done": done}, batch_size=cost.shape[:2]))
    ends = [t + 1 for t, (_, done) in enumerate(steps) if done]
    assert step.ended.tolist() == [sum(cost for cost, _ in steps[: max(ends, default=0)]), len(ends)]


def test_the_multiplier_by_hand():
    part = Lagrangian(limit=10, rate=0.1, gain=0.5)
    part.ranks, (episodes,) = Ranks(), part.postproc()
    # Costs of 15, then 0.8 * 15 + 0.2 * 0 = 12, then 0.8^5 * 12 = 3.93.
    for ended, multiplier in (([30, 2], 0.1 + 0.25), ([0, 1], 0.14 + 0.1), ([0, 5], 0)):
        episodes.ended[:] = torch.tensor(ended)
        part.on_cycle_end(Cycle(0, 2000, 0, 0, 0))
        assert part.multiplier.item() == pytest.approx(multiplier)
    part.multiplier.fill_(3)
    assert part.reward({("next", "reward"): torch.tensor(10), ("next", "info", "cost"): torch.tensor(2)}) == 1


class Tempting(toys.Counter):
    """In each of ten steps, action a pays 2a - a^2 and costs a. Under a limit of 3, 0.3 is best."""

    def __init__(self):
        super().__init__(10)
        self.action_space = spaces.Box(0, 1, (1,))

    def observe(self):
        return np.ones(1, np.float32)

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        return observation, float(2 * action[0] - action[0] ** 2), *ends, {"cost": float(action[0])}


def test_a_limit_is_held_at_the_known_optimum():
    agent = PPO(extensions=[part := Lagrangian(limit=3, rate=0.5)], gamma=0, lr=3e-3, log_std=-1.5, **SMALL)
    fit(agent, Tempting, 16_000, num_envs=8, frames_per_cycle=160, batch_size=160, passes=4)
    assert agent.act([1.0])[0] == pytest.approx(0.3, abs=0.03)
    assert part.multiplier.item() == pytest.approx(2 - 2 * 0.3, abs=0.2)


def test_a_limit_acts_where_no_episode_ends():
    def endless():
        env = Tempting()
        env.length = -1
        return env

    fit(PPO(extensions=[part := Lagrangian(limit=3)], **SMALL), endless, 64, **ROLLOUT)
    # Both cycles find the excess at its bound of 1.
    assert part.multiplier.item() == pytest.approx(0.5 + 0.02 * 64 / 1000)


def contrary():
    """An expert that does the opposite of what `Match` pays for."""
    ends = {"terminations": [True], "truncations": [False], "rewards": [0.0]}
    return [types.SimpleNamespace(observations=[[s], [s]], actions=[int(s < 0)], **ends) for s in (-1.0, 1.0)]


@pytest.mark.parametrize(("cls", "frames", "sizes"), [(PPO, 640, ROLLOUT), (DQN, 400, REPLAY)])
def test_imitation_follows_the_expert_and_not_the_env(cls, frames, sizes):
    options = SMALL | {"lr": 1e-2} | ({"epsilon": 1.0} if cls is DQN else {})
    assert score(cls(extensions=[Imitation(contrary())], **options), toys.Match, frames, **sizes) == 0
    assert (
        score(cls(extensions=[Imitation(contrary(), env_reward=50)], **options), toys.Match, frames, **sizes)
        == 1
    )


def test_imitation_is_refused_where_it_would_discard_a_limit():
    agent = PPO(extensions=[Lagrangian("t"), Imitation(contrary())], **SMALL)
    with pytest.raises(RLError, match="Imitation would discard the rewards of the extensions before it"):
        fit(agent, toys.Counter, 32, **ROLLOUT)


def test_imitation_loads_without_its_dataset_and_asks_for_it_to_train():
    def go(agent, path=None):
        fit(agent, toys.Match, 64 if path else 32, path, **ROLLOUT)[1].save_checkpoint("a.ckpt")

    go(agent := PPO(extensions=[Imitation(contrary(), actions=False)], **SMALL))
    assert_same(loaded := PPO.load_from_checkpoint("a.ckpt"), agent)
    assert loaded.act([1.0]) == agent.act([1.0])
    with pytest.raises(RLError, match=r"Imitation was given episodes from Python.*Pass it again"):
        go(PPO.load_from_checkpoint("a.ckpt"), "a.ckpt")
    with pytest.raises(RLError, match="The dataset gave data whose observation has the shape"):
        trained(PPO(extensions=[Imitation(contrary())], **SMALL))
