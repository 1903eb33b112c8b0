"""Less usual shapes of sets, masks and batches."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torch.utils.data import DataLoader

import lightning_rl as rl
from lightning_rl import DQN, GRPO, PPO, SAC, TSP, AttentionModel, RLError
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.ragged import RaggedVector
from tests.entities.toys import Gives, Shelf
from tests.helpers import REPLAY, ROLLOUT, assert_same, fit, ready, trainer

NUMBERS = spaces.Sequence(spaces.Box(0, 1, (1,)))
SMALL = {"hidden": [8], "encoders": {"bits": {"class": "SetAttention", "features": 8, "layers": 1}}}
MASKS = {"Sequence": spaces.Sequence(spaces.Discrete(2)), "MultiBinary": spaces.MultiBinary(6)}


class Bits(gym.Env):
    """Many of its items are equal, and the mask is part of the observation."""

    action_space = spaces.Discrete(1)

    def __init__(self, mask):
        self.mask = mask
        self.observation_space = spaces.Dict(bits=spaces.Sequence(spaces.Discrete(2)), legal=MASKS[mask])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(2, 7)
        self.bits, self.legal = self.np_random.integers(2, size=count), np.arange(count) % 2
        legal = self.legal if self.mask == "Sequence" else np.pad(self.legal, (0, 6 - count))
        return {"bits": self.bits, "legal": legal}, {}

    def step(self, action):
        assert self.legal[action]
        reward = float(self.bits[action])
        return self.reset()[0], reward, True, False, {}


def fit_on_bits(agent, mask):
    options = {"choose_from": "bits", "action_mask": "legal", "env_kwargs": {"mask": mask}}
    return fit(agent, Bits, 64, **options, **ROLLOUT if agent.on_policy else REPLAY)


@pytest.mark.parametrize("mask", MASKS)
def test_stored_rows_with_an_observed_mask_can_be_predicted(mask):
    data, _ = fit_on_bits(agent := DQN(**SMALL), mask)
    rows = data.buffer.draw(16, np.random.default_rng(0))
    (found,) = trainer().predict(agent, DataLoader([rows], batch_size=None, collate_fn=lambda rows: rows))
    assert torch.equal(found["action"], found["q"].masked_fill(~rows["action_mask"], -torch.inf).argmax(1))


@pytest.mark.slow
@pytest.mark.parametrize(("mask", "suffix"), [("Sequence", "onnx"), ("MultiBinary", "pt2")])
def test_equal_items_and_an_observed_mask_can_be_exported(mask, suffix):
    fit_on_bits(DQN(**SMALL), mask)[1].save_checkpoint("a.ckpt")
    (path,) = rl.export("a.ckpt", f"policy.{suffix}")  # It compares with the agent.
    assert path.exists()


def test_equal_items_do_not_keep_a_policy_from_starting_another_agent():
    fit_on_bits(first := PPO(**SMALL), "Sequence")[1].save_checkpoint("a.ckpt")
    second = DQN(init_from="a.ckpt", dueling=True)
    ready(second, lambda: Bits("Sequence"), choose_from="bits", action_mask="legal")
    seen = {"bits": [0, 1, 0, 1], "legal": [1, 1, 1, 1]}
    assert first.act(seen) % 2 == second.act(seen) % 2


def test_a_list_of_one_tensor_is_one_row_unless_that_has_rows():
    agent = ready(PPO(), lambda: Gives(NUMBERS, [[0]], [[0]]), choose_from="observation")
    assert agent.predict([torch.rand(5, 1)])["probabilities"].shape == (1, 5)
    assert agent.predict([torch.rand(3, 5, 1)])["probabilities"].shape == (3, 5)


def vector_of(*envs, mode=AutoresetMode.NEXT_STEP):
    return lambda: VectorWrapper(SyncVectorEnv(envs, autoreset_mode=mode))


def test_masks_survive_a_reset_of_some_envs():
    options = {"choose_from": "shelf", "action_mask": "legal", "num_envs": 2, **ROLLOUT}
    envs = [lambda: Shelf(wanted=True)] * 2
    fit(separate := PPO(hidden=[4]), envs[0], 32, **options)
    fit(batched := PPO(hidden=[4]), vector_of(*envs, mode=AutoresetMode.DISABLED), 32, **options)
    assert_same(separate, batched)


def test_a_vector_env_may_start_without_any_item():
    def env():
        made = Gives(NUMBERS, (), ([0.5],))
        made.action_space, made.reset = spaces.Discrete(2), lambda **_: ((), {})
        return made

    assert fit(PPO(hidden=[4]), vector_of(env, env), 32, **ROLLOUT)[0].frames == 32


def test_a_bad_final_observation_names_its_own_env():
    envs = (lambda: Gives(NUMBERS, [[0]], [[0]]), lambda: Gives(NUMBERS, [[0]], [[np.nan]], terminated=True))
    with pytest.raises(RLError, match=r"nan in observation\.items, in env 1"):
        fit(PPO(), vector_of(*envs, mode=AutoresetMode.SAME_STEP), 32, choose_from="observation", **ROLLOUT)


def test_a_list_of_rows_goes_to_the_envs_device():
    spec = ready(PPO(), lambda: Gives(NUMBERS, [[0]], [[0]]), choose_from="observation").spec
    (held := RaggedVector(Layout(spec), 2, torch.device("meta"))).read([[[0.0]], [[0.0], [1.0]]], {})
    assert {value.device.type for value in held.sides[0].values()} == {"meta"}


def test_items_too_large_for_float32_are_warned_of():
    dates = spaces.Sequence(spaces.Box(0, 2e9, (1,), np.float64))
    with pytest.warns(UserWarning, match=r"1\.7e\+09 in observation\.items, where float32 skips"):
        options = {"choose_from": "observation", **ROLLOUT}
        fit(PPO(hidden=[4]), lambda: Gives(dates, [[1.7e9]], [[1.7e9]]), 32, **options)


def test_goals_that_are_sets_are_refused():
    def env():
        goals = {"achieved_goal": [[0]], "desired_goal": [[0]]}
        made = Gives(spaces.Dict(dict.fromkeys(goals, NUMBERS)), goals, goals)
        made.compute_reward = lambda *_: 0
        return made

    with pytest.raises(RLError, match=r"hindsight needs .* each of a fixed shape"):
        fit(DQN(), env, 64, choose_from="desired_goal", hindsight=0.5, **REPLAY)


@pytest.mark.parametrize(
    ("agent", "argument"),
    [
        (lambda: PPO(actor=AttentionModel(), memory="GRU", actor_keys=["sign"]), "actor_keys"),
        (lambda: SAC(critic_keys=["sign"]), "critic_keys"),
    ],
)
def test_a_network_that_scores_items_must_be_allowed_to_see_them(agent, argument):
    with pytest.raises(RLError, match=f"{argument} must include shelf"):
        ready(agent(), Shelf, choose_from="shelf")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"choose_from": "cities"}, "visited a city twice. Set action_mask to unvisited"),
        ({"action_mask": "unvisited"}, "set choose_from to cities"),
    ],
)
def test_tours_need_both_of_their_arguments(given, message):
    with pytest.raises(RLError, match=message):
        fit(GRPO(hidden=[4]), lambda: TSP(6, 8), 48, group_size=2, **given)
