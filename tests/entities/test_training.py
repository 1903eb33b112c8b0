"""Sets and graphs with the rest of the library."""

import csv

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from lightning.pytorch.loggers import CSVLogger

import lightning_rl as rl
from lightning_rl import (
    BC,
    DQN,
    GRPO,
    PPO,
    PQN,
    SAC,
    TD3,
    TSP,
    AttentionModel,
    RLModule,
    Source,
    best_episodes,
)
from lightning_rl.compiler.graph import Graph
from tests.entities.toys import Countdown, Shelf, Successor
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    assert_same,
    check_resume,
    data_for,
    fit,
    mostly_slow,
    ready,
    score,
    trainer,
)

SMALL = {"hidden": [16], "encoders": {"shelf": {"class": "SetAttention", "features": 8, "layers": 1}}}
CHOOSING = {"choose_from": "shelf"}
MASKED = CHOOSING | {"action_mask": "legal", "env_kwargs": {"wanted": True}}
CONTINUOUS = {"env_kwargs": {"continuous": True}}
TOURS = {"choose_from": "cities", "action_mask": "unvisited", "group_size": 4}
#: An agent, its options, and those of the data.
CASES = {
    "PPO": (PPO, {"normalize_observations": True}, ROLLOUT | MASKED),
    "DQN": (DQN, {"n_step": 3, "dueling": True}, REPLAY | MASKED | {"buffer_size": 48, "num_envs": 2}),
    "SAC": (SAC, {}, REPLAY | CHOOSING | {"priority_alpha": 0.5}),
    "GRPO": (GRPO, {"actor": {"class": "AttentionModel", "static": ["value"]}}, MASKED),
    "GRPO with its own actor": (GRPO, {"kl_coef": 0.1}, CHOOSING | {"passes": 2, "microbatch_size": 8}),
    "PQN": (PQN, {}, ROLLOUT | CHOOSING),
    "TD3": (TD3, {"share_encoder": True}, REPLAY | CONTINUOUS | {"buffer_dir": "replay"}),
    "continuous SAC": (SAC, {"normalize_observations": "all"}, REPLAY | CONTINUOUS),
    "CrossQ": (SAC, {"tau": None}, REPLAY | CONTINUOUS),
    "Rainbow": (rl.Rainbow, {"network": {"class": "MLP", "hidden": [8], "noisy": True}}, REPLAY | CHOOSING),
    "PPO with a memory": (PPO, {"memory": "GRU", "sequence_length": 4}, ROLLOUT | CHOOSING),
    "DQN with a memory": (DQN, {"memory": "GRU", "sequence_length": 4, "burn_in": 2}, REPLAY | CHOOSING),
    "RND": (PPO, {"extensions": ["RND"]}, ROLLOUT | CHOOSING),
    "Anchor": (DQN, {"anchor": 50}, REPLAY | CHOOSING),
    "IQL": (rl.IQL, {}, REPLAY | CHOOSING | {"offline": False}),
    "workers": (PPO, {}, ROLLOUT | MASKED | {"num_envs": 4, "workers": 2}),
    "groups in workers": (GRPO, {}, CHOOSING | {"workers": 2}),
    "asynchronous": (DQN, {}, REPLAY | MASKED | {"num_envs": 2, "workers": 2, "asynchronous": True}),
}


@pytest.mark.parametrize("name", mostly_slow(CASES, ["PPO", "DQN", "GRPO"]))
def test_a_run_resumes_exactly_and_its_file_acts_on_more_items(name):
    cls, options, data = CASES[name]
    stop = 14 if "learning_starts" in data else 2
    whole, _ = check_resume(lambda: cls(**SMALL | options), Shelf, 128, stop, **data)
    whole.save_checkpoint("end.ckpt")
    observation, info = Shelf(40, 40).reset(seed=0)
    mask = info["legal"] if "action_mask" in data else None
    agents = whole.lightning_module, RLModule.load_from_checkpoint("end.ckpt")
    first, second = (agent.act(observation, action_mask=mask, state={}) for agent in agents)
    assert first == second and (mask is None or mask[first])


@pytest.mark.slow
@pytest.mark.parametrize("cls", [PPO, GRPO])
def test_workers_change_nothing(cls):
    sizes = MASKED | (ROLLOUT | {"num_envs": 4} if cls is PPO else {})
    fit(inline := cls(**SMALL), Shelf, 96, **sizes)
    fit(divided := cls(**SMALL), Shelf, 96, workers=2, **sizes)
    assert_same(inline, divided)


def test_statistics_are_those_of_the_items_without_padding():
    data, _ = fit(agent := DQN(**SMALL, normalize_observations=True), Shelf, 64, **REPLAY | CHOOSING)
    rows = data.buffer.read(np.arange(64))
    values = rows["observation", "shelf", "items", "value"][rows["observation", "shelf", "present"]]
    moments = agent.policy.normalizer.by_key["observation", "shelf", "items", "value"]
    assert moments.count == len(values) < rows["observation", "shelf", "present"].numel()
    assert moments.variance.item() == pytest.approx(values.var(correction=0).item())


LEARNERS = {
    "PPO": (lambda **own: PPO(lr=3e-3, **own), 3072, {"frames_per_cycle": 128, "num_envs": 8, "passes": 2}),
    "GRPO": (lambda **own: GRPO(lr=3e-3, **own), 8192, {"num_envs": 64, "group_size": 4}),
    "DQN": (lambda **own: DQN(lr=3e-3, hidden=[32], **own), 2000, {}),
    "SAC": (
        lambda **own: SAC(lr=3e-3, hidden=[32], temperature=0.1, **own),
        1600,
        {"batch_size": 32, "updates_per_frame": 0.25},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("env", [Shelf, Successor])
def test_it_learns_on_few_items_and_then_chooses_among_more(name, env):
    make, frames, sizes = LEARNERS[name]
    key, encoder, own = (
        ("shelf", "SetAttention", {"takes": 1}) if env is Shelf else ("observation", "MessagePassing", {})
    )
    agent = make(encoders={key: {"class": encoder, "features": 32, "layers": 1}})
    larger = {"more": {"env_kwargs": own | {"fewest": 12, "most": 12}}}
    found = score(
        agent, env, frames, choose_from=key, env_kwargs=own, test_envs=larger, test_episodes=100, **sizes
    )
    # The best of 12 values is 11/13 on average, and chance gives 0; or 1 against 1/12.
    assert found > (0.75 if env is Shelf else 0.95)


@pytest.mark.slow
def test_values_count_the_items_that_are_left():
    agent = DQN(lr={"start": 3e-3, "end": 0}, hidden=[32], gamma=0.5, target_every=20, epsilon=1.0)
    env = lambda: Countdown(AutoresetMode.NEXT_STEP)  # noqa: E731
    fit(agent, env, 3000, choose_from="observation", frames_per_cycle=3)
    # Item i pays i, so the best return from n items is V(n) = n - 1 + V(n - 1) / 2.
    q = agent.predict([[[1.0]], [[1.0], [2.0], [3.0]]])["q"]
    torch.testing.assert_close(q, torch.tensor([[0, 0, 0], [0.5, 1.5, 2.5]]), rtol=0, atol=0.1)


@pytest.mark.slow
def test_a_continuous_action_can_depend_on_a_set():
    agent = TD3(
        lr=3e-3, hidden=[32], encoders={"shelf": {"class": "SetAttention", "features": 16, "layers": 0}}
    )
    own = {"continuous": True, "takes": 1}
    # The best constant action loses 0.35.
    assert score(agent, Shelf, 1500, env_kwargs=own, batch_size=64, test_episodes=100) > -0.12


class Rule(Source):
    """Demonstrations of the best choice, as the env gives them."""

    def start(self, seeds):
        self.env = Shelf(takes=1)
        self.env.reset(seed=seeds[0])

    def next(self, request):
        steps = []
        for _ in range(request.steps):
            before = self.env.reset()[0]
            action = np.argmax(self.env.sign * self.env.values)
            steps.append((before, action, *self.env.step(action)[:3]))
        before, actions, after, rewards, ends = ([list(column)] for column in zip(*steps, strict=True))
        before, after = (
            {key: [[o[key] for o in side[0]]] for key in ("shelf", "sign")} for side in (before, after)
        )
        before["sign"], after["sign"] = np.array(before["sign"]), np.array(after["sign"])
        following = {"observation": after, "reward": rewards, "terminated": ends}
        return {"observation": before, "action": actions, "next": following}


def test_a_rule_is_cloned_through_a_source_and_starts_other_agents():
    sizes = {"frames_per_cycle": 16, "batch_size": 32, "updates_per_frame": 0.125, "learning_starts": 0}
    agent = BC(lr=1e-2, **SMALL)
    data, fitted = fit(
        agent, Shelf, 1600, source=Rule, env_kwargs={"fewest": 6, "takes": 1}, **CHOOSING, **sizes
    )
    assert fitted.test(agent, data, verbose=False)[0]["test/return"] > 0.5  # The best of six is 5/7.
    fitted.save_checkpoint("clone.ckpt")
    observations = [Shelf(9, 9).reset(seed=seed)[0] for seed in range(5)]
    for follower in (PPO(init_from="clone.ckpt"), DQN(init_from="clone.ckpt", dueling=True)):
        ready(follower, Shelf, **CHOOSING)
        assert [*map(follower.act, observations)] == [*map(agent.act, observations)]


def test_a_tour_costs_its_length_and_groups_share_their_cities():
    chunks = []
    agent, cities = GRPO(actor=AttentionModel(["position"])), {"cities": 5, "num_envs": 8}
    fit(agent, TSP, 80, env_kwargs=cities, postproc=[lambda chunk: chunks.append(chunk) or chunk], **TOURS)
    positions = torch.cat([chunk["observation", "cities", "items", "position"][:, 0] for chunk in chunks])
    assert len(positions.unique(dim=0)) == 4 and torch.equal(positions[0], positions[3])
    for chunk in chunks:
        for episode in chunk:
            tour = episode["observation", "cities", "items", "position"][0, episode["action"]]
            assert sorted(episode["action"].tolist()) == [*range(5)]
            length = (tour - tour.roll(1, 0)).norm(dim=1).sum()
            torch.testing.assert_close(-episode["next", "reward"].sum(), length)


@pytest.mark.parametrize("mode", mostly_slow(AutoresetMode, [AutoresetMode.SAME_STEP]))
def test_groups_in_a_batched_env_hold_one_whole_episode_each(mode):
    chunks, options = [], {"choose_from": "observation", "group_size": 2}
    check_resume(lambda: GRPO(hidden=[4]), lambda: Countdown(mode, 6), 60, 1, **options)
    postproc = [lambda chunk: chunks.append(chunk) or chunk]
    data, _ = fit(GRPO(hidden=[4]), lambda: Countdown(mode, 6), 36, postproc=postproc, **options)
    for chunk in chunks:
        first = chunk["observation", "present"][:, 0].sum(1)
        assert torch.equal(chunk["valid"].sum((1, 2)), first) and sorted(first.tolist()) == [2, 2, 3, 3, 4, 4]
    assert data.frames == 36


@pytest.mark.slow
def test_a_compiled_run_has_a_graph_for_each_power_of_two_and_resumes(monkeypatch):
    widths, original = [], Graph._compile

    def noting(graph, inputs):
        widths.append(inputs["action_mask",].shape[1])
        return original(graph, inputs)

    monkeypatch.setattr(Graph, "_compile", noting)
    options = REPLAY | CHOOSING | {"env_kwargs": {"most": 16}}
    whole, _ = check_resume(lambda: DQN(**SMALL, compile=True, epsilon=0.0), Shelf, 200, 25, **options)
    assert {*widths} == {8, 16} and len(widths) <= 3 * 4
    # After the random warm-up, which is not compiled, nothing draws numbers for each item.
    fit(eager := DQN(**SMALL, epsilon=0.0), Shelf, 200, **options)
    # Not the weights: the keys' bias has no effect and no gradient, so Adam moves it by rounding errors.
    shown = {"shelf": [Shelf(9, 9).reset(seed=0)[0]["shelf"]], "sign": np.ones((1, 1))}
    values = [agent.predict(shown)["q"] for agent in (eager, whole.lightning_module)]
    torch.testing.assert_close(*values, rtol=0, atol=1e-5)


EXPORTS = {
    "masked": (lambda: DQN(**SMALL, dueling=True, normalize_observations=True), Shelf, MASKED),
    "graph": (PPO, Successor, {"choose_from": "observation"}),
    "pooled": (lambda: SAC(**SMALL, memory="GRU"), Shelf, CONTINUOUS),
    "tour": (lambda: GRPO(actor=AttentionModel(["position"])), TSP, TOURS),
}


@pytest.mark.parametrize(
    ("name", "suffix"), mostly_slow([(n, s) for n in EXPORTS for s in ("pt2", "onnx")], [("masked", "pt2")])
)
def test_an_export_takes_any_number_of_items(name, suffix):
    make, env, options = EXPORTS[name]
    agent, fitted = ready(make(), env, **options), trainer(max_steps=0)
    fitted.fit(agent, data_for(env, 4096, **options))
    fitted.save_checkpoint("a.ckpt")
    (path,) = rl.export(
        "a.ckpt", f"policy.{suffix}", values=True
    )  # It compares with the agent at several sizes.
    if name != "graph":
        return
    for count in (1, 50):
        graph = Successor(max(count, 3), max(count, 3)).reset(seed=0)[0]
        graph = graph if count > 1 else graph._replace(nodes=graph.nodes[:1], edges=None, edge_links=None)
        edges = (
            (graph.edges, graph.edge_links) if count > 1 else (np.zeros((1, 1), "f"), np.zeros((1, 2), int))
        )
        arrays = [graph.nodes, np.ones(count, bool), *edges, np.full(len(edges[0]), count > 1)]
        names = ["nodes.items", "nodes.present", "edges.items", "edges.links", "edges.present"]
        if suffix == "onnx":
            session = pytest.importorskip("onnxruntime").InferenceSession(path)
            found = session.run(
                None, {f"observation.{n}": a[None] for n, a in zip(names, arrays, strict=True)}
            )
        else:
            found = torch.export.load(path).module()(*(torch.from_numpy(a[None]) for a in arrays))
        np.testing.assert_allclose(found[-1], agent.predict([graph])["probabilities"], rtol=1e-4)


@pytest.mark.parametrize("cls", [PPO, GRPO])
def test_the_size_of_items_is_logged_without_their_padding(cls):
    def in_minutes(chunk):
        key = ("observation", "shelf", "items", "value")
        return chunk.set(key, 500 * chunk[key].sign())

    sizes = CHOOSING | (ROLLOUT if cls is PPO else {})
    logger = CSVLogger("logs")
    fit(cls(**SMALL), Shelf, 64, None, {"logger": logger}, postproc=[in_minutes], **sizes)
    with open(logger.experiment.metrics_file_path) as file:
        assert {row["data/observation_size/shelf/items/value"] for row in csv.DictReader(file)} - {""} == {
            "500.0"
        }


def test_each_env_of_a_batch_gets_its_own_best():
    agent = ready(GRPO(), TSP, choose_from="cities", action_mask="unvisited")
    for episode in best_episodes(agent, TSP(cities=4, num_envs=5), 30):
        cities = episode["observation", "cities", "items", "position"][0]
        tours = (cities[order] for order in ([0, 1, 2, 3], [0, 1, 3, 2], [0, 2, 1, 3]))
        shortest = min((tour - tour.roll(1, 0)).norm(dim=1).sum() for tour in tours)
        torch.testing.assert_close(-episode["next", "reward"].sum(), shortest)
