"""What holds for any weights: order does not matter, and neither does the rest of the batch."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import DQN, GRPO, PPO, SAC, TSP, AttentionModel, ConfigError
from lightning_rl.entities.instances import Instances
from tests.entities.toys import Gives, Shelf, Successor
from tests.helpers import ready

QUANTILES = {"class": "Quantiles", "quantiles": 3}
AGENTS = {
    "PPO": lambda: PPO(orthogonal_init=False),
    "SAC": lambda: SAC(hidden=[16]),
    "dueling DQN": lambda: DQN(hidden=[16], dueling=True, critic_head=QUANTILES),
    "AttentionModel": lambda: GRPO(actor=AttentionModel()),
}


def outputs(agent, observations):
    """Each output for items `[rows, items]`, and any value `[rows]`."""
    found = agent.predict(observations)
    return [found[key] for key in ("probabilities", "q") if key in found], found.get("value", None)


def shelves(observations):
    return {"shelf": [o["shelf"] for o in observations], "sign": np.stack([o["sign"] for o in observations])}


def reordered(observation, order, rng):
    if isinstance(observation, dict):
        return observation | {"shelf": [observation["shelf"][i] for i in order]}
    edges = rng.permutation(len(observation.edges))
    links = np.argsort(order)[observation.edge_links]
    return spaces.GraphInstance(observation.nodes[order], observation.edges[edges], links[edges])


@pytest.mark.parametrize("name", [*AGENTS, "changing"])
@pytest.mark.parametrize("env", [Shelf, Successor])
def test_reordering_items_reorders_the_outputs_and_other_rows_change_nothing(name, env):
    key, batch = ("shelf", shelves) if env is Shelf else ("observation", list)
    if name == "changing":
        agent = GRPO(actor=AttentionModel(["value"] if env is Shelf else None))
    else:
        agent = AGENTS[name]()
    agent, rng = ready(agent, env, choose_from=key).double(), np.random.default_rng(0)
    observations = [env(most=12).reset(seed=seed)[0] for seed in (*range(8), 3, 3, 5)]
    together, values = outputs(agent, batch(observations))
    for row, observation in enumerate(observations):
        count = len(observation["shelf"] if env is Shelf else observation.nodes)
        order = rng.permutation(count)
        alone, value = outputs(agent, batch([reordered(observation, order, rng)]))
        for own, all_rows in zip(alone, together, strict=True):
            assert own.shape == (1, count) and (count < 3 or own.std() > 1e-7)
            torch.testing.assert_close(own[0], all_rows[row, order], rtol=0, atol=1e-12)
        if "DQN" not in name:
            assert together[0][row, :count].sum().item() == pytest.approx(1, abs=1e-12)
        if value is not None:
            torch.testing.assert_close(value[0], values[row], rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", AGENTS)
def test_one_item_is_chosen_and_an_empty_set_is_refused(name):
    agent = ready(AGENTS[name](), Shelf, choose_from="shelf")
    one = Shelf(most=1).reset(seed=0)[0]
    assert {agent.act(one, deterministic=False) for _ in range(5)} == {0}
    with pytest.raises(ConfigError, match="shelf has no item to choose"):
        agent.act(one | {"shelf": ()})


def test_an_empty_set_is_a_state_like_any_other_if_it_is_not_chosen_from():
    agent = ready(PPO(), Shelf, env_kwargs={"continuous": True})
    full = Shelf(fewest=5).reset(seed=0)[0]
    empty = full | {"shelf": ()}
    both = agent.predict(shelves([empty, full]))
    assert both["value"][0] != both["value"][1]
    assert agent.act(empty) == pytest.approx(both["action"][0].numpy(), abs=1e-6)
    agent.critic({"observation": _padded([0, 0])}).sum().backward()
    assert all(p.grad.isfinite().all() for p in agent.critic.parameters())


def _padded(counts):
    present = torch.arange(3) < torch.tensor(counts)[:, None]
    items = {"value": torch.zeros(len(counts), 3, 1), "colour": present.long()}
    return {"shelf": {"items": items, "present": present}, "sign": torch.ones(len(counts), 1)}


@pytest.mark.parametrize("edge_space", [None, spaces.Box(0, 1, (2,))])
def test_a_graph_may_lack_edges_in_any_of_the_usual_ways(edge_space):
    nodes = np.float32([[0.1], [0.9], [0.5]])
    bare = spaces.GraphInstance(nodes, None, None)
    space = spaces.Graph(spaces.Box(0, 1, (1,)), edge_space)
    agent = ready(PPO(orthogonal_init=False), lambda: Gives(space, bare, bare), choose_from="observation")
    empty = spaces.GraphInstance(nodes, np.zeros((0, 2)), np.zeros((0, 2), int))
    linked = spaces.GraphInstance(nodes, None if edge_space is None else np.ones((1, 2)), np.array([[0, 2]]))
    chances = agent.predict([bare, empty, linked])["probabilities"]
    torch.testing.assert_close(chances[0], chances[1])
    torch.testing.assert_close(chances[0], agent.predict([bare])["probabilities"][0])
    assert not torch.allclose(chances[0], chances[2], rtol=0, atol=1e-6)
    assert agent.act((nodes, [], [])) == chances[0].argmax()


def test_every_form_of_a_batch_gives_the_same():
    agent = ready(PPO(orthogonal_init=False), Shelf, choose_from="shelf")
    listed, stacked = ([Shelf(4, 4, stack=s).reset(seed=i)[0] for i in range(3)] for s in (False, True))
    dense = {key: np.stack([o["shelf"][key] for o in stacked]) for key in ("value", "colour")}
    wide = {
        key: torch.cat([torch.tensor(v), torch.full_like(torch.tensor(v), 7)], 1) for key, v in dense.items()
    }
    padded = {"items": wide, "present": (torch.arange(8) < 4).expand(3, -1)}
    wanted = agent.predict(shelves(listed))["probabilities"]
    for shelf in ([o["shelf"] for o in stacked], dense, padded):
        found = agent.predict(shelves(listed) | {"shelf": shelf})["probabilities"]
        torch.testing.assert_close(found[:, :4], wanted)
    with pytest.raises(ConfigError, match="differ in their numbers of rows"):
        agent(shelves(listed) | {"sign": np.ones((2, 1))})


@pytest.mark.parametrize("seed", range(10))
def test_rows_return_from_their_blocks_and_a_block_is_one_instance(seed):
    rng = np.random.default_rng(seed)
    kinds = torch.tensor(rng.random((rng.integers(1, 9), 3, 2)))
    which = torch.tensor(rng.geometric(0.4, rng.integers(1, 60)) % len(kinds))
    instances, numbers = Instances([kinds[which]]), torch.arange(len(which))
    blocks = instances.in_blocks(numbers)
    assert len(instances.distinct(which)) == len(which.unique()) and blocks.numel() < 3 * len(which)
    assert torch.equal(instances.as_rows(blocks), numbers)
    of_block = instances.for_blocks(instances.distinct(which))[:, None].expand_as(blocks)
    assert torch.equal(instances.as_rows(of_block), which)


def test_an_instance_is_encoded_once_and_again_when_weights_change():
    options = {"choose_from": "cities", "action_mask": "unvisited"}
    agent, passes = ready(GRPO(actor=AttentionModel(["position"])), TSP, **options), []
    agent.actor.encoder.sets[0].register_forward_hook(lambda *hook: passes.append(len(hook[2])))
    env = TSP(5, 6)
    observation, info = env.reset(seed=[1, 1, 2, 2, 1, 1])
    for _ in range(3):
        before = agent.predict(observation, action_mask=info["unvisited"])
        last = observation, info["unvisited"]
        observation, *_, info = env.step(before["action"])
    assert passes == [2]
    agent.actor.encoder.sets[0].embed[0].weight.detach().numpy()[:] *= 2
    after = agent.predict(last[0], action_mask=last[1])
    assert passes == [2, 2] and not torch.allclose(after["probabilities"], before["probabilities"])
