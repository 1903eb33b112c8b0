"""`forward`, `predict`, `trainer.predict`, and networks before a fit."""

import collections
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader, TensorDataset

from lightning_rl import DQN, PPO, SAC, RLDataModule, RLError
from tests import toys
from tests.helpers import (
    AGENTS,
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    built,
    data_for,
    digest,
    fit,
    tiny,
    trained,
    trainer,
)
from tests.toys import Everything

HAS = {
    "PPO": {"value", "probabilities"},
    "IQL": {"value", "q"},
    "BC": set(),
    "TDMPC2": {"q", "next"},
    "DreamerV3": {"value", "next"},
} | dict.fromkeys(("DQN", "PQN", "Rainbow", "QR-DQN"), frozenset({"value", "q"}))


@pytest.mark.parametrize("name", AGENTS)
def test_a_batch_gives_what_act_gives_for_each_row(name):
    agent, env, sizes = tiny(name, normalize_observations=True)
    agent.build_networks(data_for(env, 1, **sizes))
    agent.policy.normalizer.moments[0].shift.fill_(0.7)
    observations, before = 3 * torch.randn(6, agent.spec.observation.size), digest(agent)
    predicted = agent.predict(observations, state={})
    assert np.allclose(predicted["action"], [agent.act(row, state={}) for row in observations], atol=1e-5)
    assert torch.equal(agent(observations.numpy(), state={}), predicted["action"])
    assert ({*predicted.keys()}, predicted.batch_size) == ({"action", *HAS.get(name, {"q"})}, (6,))
    assert (digest(agent), agent.training) == (before, True)


def constant(*outputs):
    def network(inputs, size):
        layer = torch.nn.Linear(inputs, size)
        layer.weight.data.zero_()
        layer.bias.data.copy_(torch.tensor(outputs[:size]))
        return layer

    return network


def test_values_and_probabilities_with_a_mask_in_the_envs_units():
    parts = spaces.Box(0, 1), spaces.Discrete(3, start=10), "legal"
    mask, seen = torch.tensor([[1, 1, 1], [1, 1, 0]]), torch.zeros(2, 1)
    ppo = built(PPO(network=constant(*np.log([1, 3, 4]).tolist()), critic_network=constant(5)), *parts)
    predicted = ppo.predict(seen, action_mask=mask)
    assert predicted["probabilities"].flatten().tolist() == pytest.approx(
        [1 / 8, 3 / 8, 1 / 2, 1 / 4, 3 / 4, 0]
    )
    assert (predicted["action"].tolist(), predicted["value"].tolist()) == ([12, 11], [5, 5])
    dqn = built(DQN(network=constant(1, 2, 3), normalize_rewards=True), *parts)
    dqn.reward_normalizer.scale.fill_(0.5)
    predicted = dqn.predict({"observation": seen, "action_mask": mask})
    assert (predicted["q"].tolist(), predicted["value"].tolist()) == ([[2, 4, 6]] * 2, [6, 4])
    drawn = ppo(torch.zeros(200, 1), action_mask=mask[[1] * 200], deterministic=False)
    assert set(drawn.tolist()) == {10, 11}


def test_nested_actions_are_clipped_and_typed():
    action = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 5, (1,), np.int16)])
    agent = built(PPO(network=constant(0, 1, 9)), spaces.Box(0, 1), action)
    choice, amount = agent(torch.zeros(2, 1))
    assert (choice.tolist(), amount.tolist(), amount.dtype) == ([1, 1], [[5], [5]], torch.int16)
    assert [*agent.predict(torch.zeros(2, 1))["probabilities"].keys()] == ["0"]


def test_memory_masks_and_nested_observations():
    agent, options = PPO(memory="GRU", **SMALL), {"continuous": False, "pixels": True, "masked": True}
    data, _ = fit(agent, Everything, 64, env_kwargs=options, action_mask="legal", **ROLLOUT)
    rows = data.buffer.sample(50)
    predicted = agent.predict(rows)
    assert rows["action_mask"].gather(1, predicted["action"][:, None]).all()
    env, single, batched = Everything(**options), {}, {}
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        action = agent.act(observation, action_mask=info["legal"], state=single)
        twice = torch.utils.data.default_collate([observation] * 2)
        last = agent.predict(twice, action_mask=[info["legal"]] * 2, state=batched)
        assert last["action"].tolist() == [action] * 2
    assert torch.allclose(last["next", "state"], single["memory"], atol=1e-6)
    with pytest.raises(RLError, match="this agent has a memory"):
        agent(twice, action_mask=[info["legal"]] * 2)
    with pytest.raises(RLError, match=r"state has the shape \(1, 64\)"):
        agent(twice, action_mask=[info["legal"]] * 2, state=single)


def test_a_space_with_its_own_key_called_observation():
    space = spaces.Dict(observation=spaces.Box(0, 1), goal=spaces.Box(0, 1))
    agent, seen = built(SAC(**SMALL), space, spaces.Box(0, 1)), dict.fromkeys(space, torch.rand(3, 1))
    assert torch.equal(agent(seen), agent({"observation": seen}))


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_trainer_predict_on_any_loader_after_a_fit_or_from_a_file():
    agent, seen = trained(DQN(**SMALL), save="a.ckpt"), torch.randn(5, 4)
    expected = agent.predict(seen)
    for fitted, model, source, path in (
        (agent.trainer, agent, seen, None),
        (trainer(precision="bf16-mixed"), agent, TensorDataset(seen), None),
        (trainer(), DQN(**SMALL), [{"observation": row} for row in seen], "a.ckpt"),
    ):
        predicted = torch.cat(fitted.predict(model, DataLoader(source, 2), ckpt_path=path))
        assert torch.allclose(predicted["q"], expected["q"], atol=1e-6)


def test_mistakes():
    with pytest.raises(RLError, match=r"no networks yet.*build_networks"):
        DQN()(torch.zeros(1, 4))
    agent = DQN(**SMALL).build_networks(data_for("CartPole-v1", 1))
    with pytest.raises(RLError, match=r"shape \(4,\).*a batch.*use act"):
        agent(torch.zeros(4))
    with pytest.raises(RLError, match="NaN"):
        agent.predict(torch.full((2, 4), torch.nan))


@pytest.mark.parametrize("seed", [0, None])
def test_networks_built_first_are_those_that_a_fit_would_build(seed):
    def run(early):
        torch.manual_seed(1)
        agent, data = SAC(**SMALL), data_for("Pendulum-v1", 60, seed=seed, **REPLAY)
        assert ("Linear" in str(agent.build_networks(data) if early else agent)) == early
        trainer().fit(agent, data)
        return agent

    assert_same(run(True), run(False))


def test_any_sequence_or_mapping_is_as_good_as_a_list_or_dict():
    def run(items, mapping):
        agent = DQN(hidden=items([8]), lr=mapping({"start": 0.01}), optimizer=mapping({"class": "SGD"}))
        options = {"info_keys": items(["t"]), "env_kwargs": mapping({"length": 4}), "val_episodes": 0}
        options["wrappers"] = items([mapping({"class": "TimeLimit", "max_episode_steps": 3})])
        options["roles"] = mapping({"learner": mapping({"threads": 1})})
        data = RLDataModule(toys.Counter, total_frames=60, seed=0, **options | REPLAY)
        (fitted := trainer()).fit(agent, data)
        fitted.save_checkpoint("a.ckpt")
        return DQN.load_from_checkpoint("a.ckpt")

    plain = run(list, dict)
    assert_same(run(collections.UserList, collections.UserDict), plain)
    assert_same(run(tuple, types.MappingProxyType), plain)
