"""What envs may give, and the errors for the rest."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from torch import nn

from lightning_rl import BC, DQN, GRPO, PPO, TD3, AttentionModel, CrossQ, DreamerV3, Imitation, RLError
from tests.entities.toys import Countdown, Gives, Shelf, Successor
from tests.helpers import REPLAY, ROLLOUT, assert_same, check_resume, fit, ready

PAIRS = spaces.Sequence(spaces.Box(0, 1, (2,)))
GRAPH = spaces.Graph(spaces.Discrete(2), spaces.Box(0, 1, (1,)))
NO_POINTER = {"choose_from": None, "env_kwargs": {"continuous": True}}
GOOD = {"Sequence": [[0, 0]], "Graph": GraphInstance([0], None, None)}


def fit_on(env, **options):
    fit(DQN(hidden=[4]), env, 8, choose_from="observation", learning_starts=0, **options)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (PAIRS, (), "no item in observation to choose from.*in env 0 at frame 1.*item for waiting"),
        (PAIRS, None, "a NoneType as observation.items, which must be a list or an array"),
        (
            PAIRS,
            np.zeros((2, 3)),
            r"observation.items has the shape \(2, 3\) where its spaces call for \(2, 2",
        ),
        (PAIRS, [[0, 0], [0]], "no array of one shape"),
        (PAIRS, [[0, np.nan]], "nan in observation.items, in env 0 at frame 1"),
        (
            GRAPH,
            GraphInstance([0, 1], [[1]], [[0, 2]]),
            "2 as an end of an edge in observation, which has no",
        ),
        (GRAPH, GraphInstance([0, 1], [[1]], [[-1, 0]]), "-1 as an end of an edge"),
        (GRAPH, GraphInstance([0, 1], [[1]], [[0.5, 0]]), "0.5 in observation.edges.links"),
        (GRAPH, GraphInstance([0, 1], [[1]] * 3, [[0, 1, 0], [1, 0, 0]]), r"links has the shape \(2, 3\)"),
        (GRAPH, GraphInstance([0, 1], None, [[0, 1]]), "0 items in observation.edges.items, but 1 in"),
        (GRAPH, GraphInstance([0, 5], None, None), r"5 in observation.nodes.items, outside its space"),
        (GRAPH, {"nodes": [0]}, "a dict as observation.*GraphInstance"),
        (
            spaces.Graph(spaces.Discrete(2), None),
            GraphInstance([0], [[1]], [[0, 0]]),
            "Give it an edge_space",
        ),
    ],
)
def test_a_bad_value_is_named(space, value, message):
    with pytest.raises(RLError, match=message):
        fit_on(lambda: Gives(space, GOOD[type(space).__name__], value))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([True], "an action_mask of 1 entries for 2 items"),
        ([True, False, True], "an action_mask of 3 entries for 2 items"),
        ([False, False, False], "no legal item in observation to choose from"),
    ],
)
def test_a_mask_that_does_not_fit_the_items_is_named(mask, message):
    def env():
        return Gives(PAIRS, [[0, 0]], np.zeros((2, 2)), {"legal": mask})

    with pytest.raises(RLError, match=message):
        fit_on(env, action_mask="legal")


class Pooled(nn.Module):
    def __init__(self, space, context):
        super().__init__()

    def forward(self, value, context):
        return context


def with_space(**parts):
    return lambda: type("Other", (Successor,), parts)()


@pytest.mark.parametrize(
    ("agent", "data", "message"),
    [
        (PPO, {"choose_from": "shelves"}, "got 'shelves'; those are shelf"),
        (PPO, {"choose_from": "sign"}, "choose_from must name a part .* any number of items"),
        (PPO, {"env": "CartPole-v1"}, "choose_from must name .* there is none in Box"),
        (PPO, {"env_kwargs": {"continuous": True}}, "choose_from needs a Discrete action"),
        (TD3, {}, "needs Box actions, but the env's are the index of an item"),
        (DreamerV3, {}, "choose_from does not apply|any number of items"),
        (lambda: DreamerV3(hidden=[4]), NO_POINTER, "any number of items"),
        (CrossQ, {}, "a batch norm in the network would count padding"),
        (BC, {"dataset": {"observation": [0]}}, "dataset: no format holds"),
        (lambda: PPO(extensions=[Imitation("expert.csv")]), NO_POINTER, "dataset: no format holds"),
        (lambda: PPO(share_encoder=True), {}, "share_encoder does not apply with choose_from"),
        (lambda: PPO(actor_keys=["sign"]), {}, "actor_keys must include shelf"),
        (lambda: PPO(encoders={"shelf": "MLPEncoder"}), {}, r"built as encoder\(space, context\)"),
        (lambda: PPO(encoders={"shelf": "MessagePassing"}), {}, "MessagePassing needs a Graph"),
        (lambda: PPO(encoders={"shelf": Pooled}), {}, r"must return \[rows, items, features\]"),
        (lambda: GRPO(actor=AttentionModel(["size"])), {}, "static names 'size', and an item has the keys"),
        (lambda: GRPO(actor=AttentionModel(heads=5)), {}, "heads=5 must divide"),
        (lambda: GRPO(actor=AttentionModel()), NO_POINTER, "set the data's choose_from"),
        (PPO, {"env": with_space(observation_space=spaces.Sequence(PAIRS))}, "an item of .* no fixed shape"),
        (PPO, {"env": with_space(action_space=PAIRS)}, "action is a Sequence space"),
        (PPO, {"env": with_space(observation_space=spaces.Sequence(spaces.Tuple([GRAPH])))}, "Use a Dict"),
    ],
)
def test_what_cannot_work_is_refused_by_name(agent, data, message):
    with pytest.raises(RLError, match=message):
        fit(agent(), frames=64, **{"env": Shelf, "choose_from": "shelf"} | data)


def test_a_forgotten_choose_from_is_noticed():
    with pytest.raises(RLError, match=r"Discrete\(1\).*set choose_from to shelf"):
        ready(PPO(), Shelf)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_batched_env_gives_true_transitions_and_resumes(mode):
    options = {"choose_from": "observation", **REPLAY, "frames_per_cycle": 6, "learning_starts": 18}
    whole, _ = check_resume(lambda: DQN(hidden=[4]), lambda: Countdown(mode), 48, 5, **options)
    stored = rows_of(whole.datamodule)
    counts, following = (stored[(*step, "observation", "present")].sum(1) for step in ((), ("next",)))
    assert {*counts.tolist()} == {1, 2, 3, 4} and torch.equal(following, counts - 1)
    assert torch.equal(stored["next", "terminated"][:, 0], following == 0)
    assert torch.equal(stored["observation", "items"].sum((1, 2)), counts * (counts + 1) / 2)
    assert torch.equal(stored["action_mask",], stored["observation", "present"])


def rows_of(data):
    return data.buffer.read(data.buffer.ring.draw(np.random.default_rng(0), 500))


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
@pytest.mark.parametrize("env", [Shelf, Successor])
def test_gymnasiums_vector_envs_train_as_separate_envs_do(mode, env):
    def vector():
        return VectorWrapper(SyncVectorEnv([env] * 2, autoreset_mode=mode))

    options = {"choose_from": "shelf" if env is Shelf else "observation", "num_envs": 2, **ROLLOUT}
    fit(separate := PPO(), env, 32, **options)
    fit(batched := PPO(), vector, 32, **options)
    assert_same(separate, batched)
