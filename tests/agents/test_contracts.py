"""What an agent can declare: an actor's state, the sequences that it samples, and its parts' state."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from lightning_rl import (
    BC,
    DQN,
    PPO,
    SAC,
    Decision,
    Mode,
    Objective,
    RLError,
    RLModule,
    Sequences,
    StatefulActor,
    Target,
    export,
)
from lightning_rl.networks.modes import running_statistics
from tests import toys
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    check_resume,
    fit,
    rows,
    tensors_in,
    tiny,
    trained,
    weights,
)
from tests.toys import episodes


class Counting(StatefulActor):
    """Counts its episode's steps, and answers each action with the other."""

    state_size, extras = 1, {"guess": (2,)}

    def __init__(self, network):
        super().__init__()
        self.network = network

    def act(self, step, *, explore):
        action = torch.where(step["is_first"][:, 0], 0, 1 - step["previous_action"])
        return Decision(action, step["actor_state"] + 1, {"guess": self.network(step)})


class Stateful(RLModule):
    def build(self, networks):
        return Counting(networks.acting(2))

    def objectives(self):
        return [Objective("fit", self.loss, [self.actor])]

    def loss(self, batch):
        wrong = (batch["actor_state"] != batch["observation"]) | (
            batch["is_first"] != (batch["observation"] == 0)
        )
        error = self.actor.network(batch) - batch["guess"] - batch["previous_action"][:, None]
        return error.square().mean(), {"wrong": wrong}


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({}, {}),
        ({"memory": "GRU", "sequence_length": 2, "n_step": 2}, {}),
        pytest.param({"compile": True}, {}, marks=pytest.mark.slow),
        pytest.param({}, {"workers": 1}, marks=pytest.mark.slow),
        pytest.param({}, {"asynchronous": True}, marks=pytest.mark.slow),
    ],
)
def test_an_actors_state_follows_through_rows_resuming_and_acting(model, data):
    sizes = REPLAY | data | {"num_envs": 2, "env_kwargs": {"length": 5}}
    trainer, _ = check_resume(lambda: Stateful(**model, **SMALL), toys.Counter, 80, stop=13, **sizes)
    agent = trainer.lightning_module
    assert trainer.callback_metrics["fit/wrong"] == 0
    stored = rows(trainer.datamodule)
    _, known = agent.policy.read_state(stored["state"])
    later = ~known["is_first"][1:, 0]
    assert torch.equal(known["previous_action"][1:][later], stored["action"][:-1][later])  # In warm-up too.
    assert stored["action"][-5:].tolist() in ([0, 1, 0, 1, 0], [0, 0, 1, 0, 1])
    assert stored["guess"].shape == (len(stored), 2)
    state = {}
    assert [agent.act([t], state=state) for t in range(4)] == [0, 1, 0, 1]
    assert agent.predict(torch.zeros(3, 1), state={})["guess"].shape == (3, 2)


def test_an_export_carries_the_actors_state():
    fit(Stateful(**SMALL), toys.Counter, 44, **REPLAY)[1].save_checkpoint("a.ckpt")
    export("a.ckpt", "a.pt2")
    policy, state, actions = torch.export.load("a.pt2").module(), torch.zeros(2, 3), []
    for _ in range(3):
        action, state = policy(torch.zeros(2, 1), state)
        actions.append(action[0].item())
    assert (actions, state[0].tolist()) == ([0, 1, 0], [3, 0, 1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("extras", {"guess": (3,)}, "gave the shapes"), ("extras", {"weight": ()}, "weight already")],
)
def test_a_wrong_declaration_is_named(name, value, message, monkeypatch):
    monkeypatch.setattr(Counting, name, value)
    with pytest.raises(RLError, match=message):
        fit(Stateful(**SMALL), toys.Counter, 44, **REPLAY)


def test_a_dataset_feeds_an_agent_with_a_memory():
    agent = BC(memory="GRU", sequence_length=2, **SMALL)
    data, _ = fit(agent, toys.Counter, 8, dataset=list(episodes(toys.Counter(), 5)), batch_size=8)
    assert (rows(data)["state"] == torch.zeros(15, 64)).all()


def sampling(base, sequences):
    class Sampling(base):
        seen = []

        def needs(self):
            return dataclasses.replace(super().needs(), sequences=sequences)

        def loss(self, batch):
            self.seen.append(batch)
            loss, metrics = super().loss(batch.flatten() if batch.ndim > 1 else batch)
            return loss, metrics | {"td_error": torch.ones(batch.shape)}

    return Sampling(**SMALL)


@pytest.mark.parametrize("cross", [False, True])
def test_replayed_sequences_are_as_declared(cross):
    agent = sampling(DQN, Sequences(4, burn_in=1, lookahead=2, cross_episodes=cross, flatten=False))
    fit(agent, toys.Counter, 120, num_envs=2, priority_alpha=0.5, buffer_size=50, **REPLAY)
    assert {batch.shape for batch in agent.seen} == {(4, 7)}
    batch = torch.cat(agent.seen)
    t, counts, restart = batch["observation"][..., 0], batch["weight"][..., 0] > 0, batch["restart"][..., 0]
    assert not counts[:, [0, 5, 6]].any() and restart[:, 0].all()
    both = counts[:, 1:] & counts[:, :-1]
    assert ((t[:, :-1] + 1) % 3 == t[:, 1:])[both].all()
    assert torch.equal(restart[:, 1:][both], (t[:, 1:] == 0)[both])
    assert restart[:, 1:][both].any() == cross
    assert counts.sum(1).max() == 3 + cross


def test_a_rollouts_sequences_and_what_it_cannot_give():
    fit(agent := sampling(PPO, Sequences(4, cross_episodes=True, flatten=False)), toys.Counter, 32, **ROLLOUT)
    batch = torch.cat(agent.seen[:2])
    assert sorted(batch["observation"][:, 0, 0].tolist()) == sorted(4 * i % 3 for i in range(8))
    assert torch.equal(batch["restart"][:, 1:], batch["observation"][:, 1:] == 0)
    fit(agent := sampling(PPO, Sequences(4, cross_episodes=True)), toys.Counter, 32, **ROLLOUT)
    assert agent.seen[0].shape == (16,)
    with pytest.raises(RLError, match="sequences: Sampling is on-policy"):
        fit(sampling(PPO, Sequences(4, burn_in=1)), toys.Counter, 32, **ROLLOUT)


def test_an_on_policy_loss_can_read_the_normalised_next_observation():
    class Curious(PPO):
        def loss(self, batch):
            step = batch["next", "observation"] - batch["observation"]
            assert torch.allclose(step, self.policy.normalizer.moments[0].scale.expand_as(step))
            return super().loss(batch)

    fit(agent := Curious(normalize_observations=True, **SMALL), toys.Counter, 64, **ROLLOUT)
    assert agent.policy.normalizer.moments[0].scale > 1.1


def test_a_teachers_targets_and_schedules_stay_as_they_are():
    teacher = trained(SAC(lr={"start": 1e-2, "end": 1e-3}, **SMALL))
    before = copy.deepcopy(tensors_in(teacher))

    class Student(SAC):
        def build(self, networks):
            self.teacher, self.frozen = teacher, nn.Linear(1, 1).requires_grad_(False)
            self.lagging = Target(self.frozen, 0.5)
            self.frozen.bias += 1
            actor = super().build(networks)
            self.slower = Target(self.target.network, 1.0)
            return actor

    student = trained(Student(**SMALL), frames=64)
    assert_same(teacher, before)
    assert (student.frozen.bias - student.lagging.network.bias).item() == pytest.approx(1)
    assert torch.equal(weights(student.slower), weights(student.target))


@pytest.mark.parametrize("name", ["SAC", "TD3", "TD3BC", "IQL"])
def test_a_critics_statistics_move_only_when_it_learns(name):
    agent, env, sizes = tiny(name, critic_network={"class": "MLP", "hidden": [8], "batch_norm": True})
    fit(agent, env, 64, **sizes | {"learning_starts": 32, "updates_per_frame": 1})
    counts = {
        int(x) for key, x in agent.state_dict().items() if key.endswith("batches") and "target" not in key
    }
    assert counts == {32}


def test_a_layer_declares_its_running_statistics():
    layer = nn.Identity()
    for name in ("centre", "running_mean"):
        layer.register_buffer(name, torch.zeros(1))
    assert list(map(id, running_statistics(layer))) == [id(layer.running_mean)]
    layer.running_statistics = ["centre"]
    assert list(map(id, running_statistics(layer))) == [id(layer.centre)]
    del layer.running_mean
    with Mode.at_rest(layer):
        assert not layer.training
