"""Every agent, on envs whose right values and actions are known."""

import numpy as np
import pytest
import torch

from lightning_rl import PPO, SAC, TD3, TDMPC2, XQC, DreamerV3
from tests import toys
from tests.helpers import (
    AGENTS,
    MODEL_BASED,
    OFFLINE,
    able,
    assert_same,
    first_difference,
    fit,
    mostly_slow,
    score,
    tiny,
)
from tests.internals import engine_of

CASES = [(name, continuous) for name, (_, continuous, _) in AGENTS.items() if name not in OFFLINE]
CASES += [("PPO", True), ("SAC", False), ("DreamerV3", True)]
CASES = mostly_slow(CASES, [case for case in CASES if case[0] in ("PPO", "SAC", "TD3", "DQN", "PQN")])


def quick(name, **options):
    if name in MODEL_BASED:
        return *able(name, **options), 600
    agent, _, sizes = tiny(name, lr={"start": 1e-2, "end": 1e-3}, **options)
    return agent, sizes | {"batch_size": 32}, 1600 if agent.on_policy else 700


def value_of(agent):
    step = {"observation": torch.ones(1, 1)}
    if isinstance(agent, (TDMPC2, DreamerV3)):
        return agent.predict(step, state={})["q" if isinstance(agent, TDMPC2) else "value"]
    if hasattr(agent.actor, "per_action"):
        return agent.actor.eval()(step).logits.max()
    if isinstance(agent, PPO):
        return agent.critic(step)
    q = agent.critic.eval()(step, torch.zeros(1, 1))
    return q.mean() if getattr(agent, "discrete", False) else agent.head.value(q).mean()


@pytest.mark.parametrize(("name", "continuous"), CASES)
@pytest.mark.parametrize(("truncate", "value"), [(False, 1), (True, 2)])
def test_truncation_bootstraps_and_termination_does_not(name, continuous, truncate, value):
    cls, _, defaults = AGENTS[name]
    options = {"temperature": 1e-8, "learn_temperature": False} if issubclass(cls, SAC) else {}
    if issubclass(cls, (SAC, TD3, TDMPC2, DreamerV3)) and "tau" not in defaults:
        options["tau"] = 0.2
    if cls is XQC:  # These returns have no spread to scale by.
        options["normalize_rewards"] = False
    agent, sizes, frames = quick(name, gamma=0.5, **options)
    fit(agent, lambda: toys.Still(truncate, continuous), frames, **sizes)
    assert value_of(agent).item() == pytest.approx(value, abs=0.15)


@pytest.mark.parametrize(("name", "continuous"), CASES)
def test_finds_the_best_action(name, continuous):
    options = {"temperature": 0.1} if issubclass(AGENTS[name][0], SAC) else {}
    if name == "PPO":  # A spread as wide as the bounds would favour a mean beyond them.
        options["log_std"] = -1.0
    agent, sizes, frames = quick(name, **options)
    if not agent.on_policy:  # Enough random actions for a critic to see where the peak is.
        sizes, frames = sizes | {"learning_starts": 400}, frames + 500
    assert score(agent, lambda: toys.Match(continuous), frames, **sizes) > 0.7
    for sign in (-1, 1):
        best = sign / 2 if continuous else sign > 0
        assert np.allclose(agent.act(np.array([sign]), state={}), best, atol=0.25)


class Invest(toys.Counter):
    """The first action costs its size, and two steps later pays three times that. The best return is 2."""

    def step(self, action):
        self.stake = float(np.ravel(action)[0]) if self.t == 0 else self.stake
        _, _, end, _, _ = super().step(action)
        return self.observe(), {1: -self.stake, 2: 0.0, 3: 3 * self.stake}[self.t], end, False, {}

    def observe(self):
        return np.array([self.t + self.stake / 3 if self.t else 0], np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "continuous"), [("TDMPC2", True), ("DreamerV3", True), ("DreamerV3", False)]
)
def test_gives_up_a_reward_for_a_larger_one_later(name, continuous):
    agent, sizes = able(name)
    assert score(agent, lambda: Invest(continuous=continuous), 1000, **sizes) > 1.7


@pytest.mark.parametrize("name", AGENTS)
def test_the_seed_decides_the_weights(name):
    def run(seed, unrelated):
        torch.manual_seed(unrelated)
        agent, env, sizes = tiny(name)
        fit(agent, env, 96, seed=seed, **sizes)
        return agent

    assert_same(first := run(1, 0), run(1, 5))
    assert first_difference(first, run(2, 0))


def test_without_a_seed_torchs_generator_decides():
    def run(seed):
        torch.manual_seed(seed)
        agent, env, sizes = tiny("DQN")
        fit(agent, env, 64, seed=None, **sizes)
        return agent

    assert_same(first := run(1), run(1))
    assert first_difference(first, run(2))


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_evaluation_leaves_training_alone(name):
    def run(**options):
        agent, env, sizes = tiny(name, normalize_observations=True)
        fit(agent, env, 128, with_trainer={"num_sanity_val_steps": 2}, **sizes, **options)
        return agent

    assert_same(run(val_episodes=0), run(val_episodes=2, frames_per_epoch=32))


@pytest.mark.parametrize("memory", [None, "LSTM"])
def test_ppos_first_ratio_is_one_with_normalisers(memory):
    ratios = []

    class Watched(PPO):
        def loss(self, batch):
            log_prob = self.actor(batch).log_prob(batch["action"])
            ratios.append((log_prob - batch["action_log_prob"]).exp().detach())
            return super().loss(batch)

    agent = Watched(normalize_observations=True, normalize_rewards=True, lr=0.01, memory=memory)
    fit(agent, "Pendulum-v1", 256, frames_per_cycle=64, batch_size=64, passes=2)
    assert len(ratios) == 8
    for first, second in zip(ratios[::2], ratios[1::2], strict=True):
        assert torch.allclose(first, torch.ones(64), atol=1e-5)
        assert not torch.allclose(second, torch.ones(64), atol=1e-5)


def test_kl_stop_skips_the_step_and_ends_the_cycle():
    agent = PPO(lr=0.05, target_kl=1e-5)
    _, trainer = fit(agent, "CartPole-v1", 192, frames_per_cycle=64, batch_size=64, passes=10)
    assert next(iter(trainer.optimizers[0].state.values()))["step"] == 3
    assert engine_of(agent).updates == 6


def test_sacs_temperature_follows_the_entropy():
    for target, direction in ((-20, -1), (20, 1)):
        agent, env, sizes = tiny("SAC", target_entropy=target)
        fit(agent, env, 80, **sizes)
        assert agent.log_temperature.sign() == direction
