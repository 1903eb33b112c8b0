"""What any extension can rely on."""

import dataclasses

import pytest
import torch
from torch import nn

from lightning_rl import (
    BC,
    DQN,
    PPO,
    RND,
    SAC,
    CorrelatedNoise,
    Extension,
    Lagrangian,
    RandomShift,
    RLError,
    RLModule,
)
from lightning_rl.cli.main import main
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, assert_same, fit, rows, trained, weights
from tests.toys import episodes


class Diary(Extension):
    def __init__(self):
        super().__init__()
        self.calls, self.cycles = [], []

    def note(self, name, value=None):
        self.calls.append(name)
        return value

    def on_fit_start(self):
        self.note("start")

    def on_chunk(self, chunk):
        return self.note("chunk", chunk)

    def reward(self, rows):
        return self.note("reward", rows["next", "reward"])

    def on_minibatch(self, batch):
        return self.note("minibatch", batch)

    def after_step(self, objective):
        self.note(objective)

    def on_cycle_end(self, cycle):
        self.cycles.append(self.note("end", dataclasses.astuple(cycle)))


def test_the_order_of_hooks_and_that_looking_changes_nothing():
    agent = trained(SAC(extensions=[diary := Diary()], **SMALL), frames=48)
    update = ["reward", "minibatch", "critic", "actor"]
    assert diary.calls == ["start", *["chunk", "end"] * 10, *["chunk", *update, *update, "end"] * 2]
    assert diary.cycles[-2:] == [(44, 4, 2, 2, 2), (48, 4, 4, 2, 0)]
    assert_same(agent, trained(SAC(**SMALL), frames=48))
    trained(PPO(extensions=[diary := Diary()], **SMALL), frames=32)
    assert diary.calls == ["start", "chunk", "reward", *["minibatch", "ppo"] * 4, "end"]


class Times(Extension):
    def __init__(self, factor, offset=0.0):
        super().__init__()
        self.factor, self.offset = factor, offset

    def reward(self, rows):
        return self.factor * rows["next", "reward"] + self.offset


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("memory", [None, "GRU"])
@pytest.mark.parametrize("cls", [PPO, DQN])
def test_changed_rewards_are_learnt_as_if_the_env_gave_them(cls, memory, normalize):
    options = SMALL | {"normalize_rewards": normalize, "memory": memory, "sequence_length": 4}
    agent, sizes = cls(extensions=[Times(2), Times(4, 1)], **options), ROLLOUT if cls.on_policy else REPLAY
    data, trainer = fit(agent, toys.Counter, 64, **sizes)
    nine = [lambda chunk: chunk.set(("next", "reward"), 9 * chunk["next", "reward"])]
    fit(plain := cls(**options), toys.Counter, 64, postproc=nine, **sizes)
    assert_same(agent, plain)
    assert trainer.callback_metrics["train/return"] == 3
    assert cls.on_policy or (rows(data)["next", "reward"] == 1).all()


class Anchored(Extension):
    """Pulls a parameter of its own to 1 through the first objective, and holds it under 0.01."""

    def build(self, networks):
        self.x = nn.Parameter(torch.zeros(()))

    def objectives(self, objectives):
        return [objectives[0].plus(lambda batch: (self.x * -1, {"x": self.x}), [self.x]), *objectives[1:]]

    def after_step(self, objective):
        self.x.clamp_(max=0.01)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_term_joins_an_objective_and_a_step_is_followed(compile):
    def run(frames):
        options = {"optimizer": "SGD", "lr": 0.002, "max_grad_norm": None, "compile": compile}
        _, trainer = fit(
            DQN(extensions=[part := Anchored()], **options, **SMALL), toys.Counter, frames, **REPLAY
        )
        return part.x.item(), trainer.callback_metrics

    x, metrics = run(48)
    assert x == pytest.approx(4 * 0.002)
    assert metrics["critic/x"] == pytest.approx(1.5 * 0.002)  # The loss saw 0 to 3 steps.
    assert run(80)[0] == pytest.approx(0.01)


@pytest.mark.filterwarnings("ignore:No policy kept to lagrangian/cost <= 1")
def test_from_yaml_through_a_checkpoint_with_its_state_and_metrics(tmp_path):
    (tmp_path / "c.yaml").write_text("""
model:
  class_path: PPO
  init_args:
    normalize_observations: true
    extensions: [RND, {class: Lagrangian, cost: t, limit: 1}, {class_path: Lagrangian, init_args: {cost: t}}]
data: {env: tests.toys.Counter, total_frames: 64, frames_per_cycle: 32, val_episodes: 1, test_episodes: 1}
trainer: {accelerator: cpu}
""")
    main(["fit", "--config=c.yaml"])
    last = "lightning_logs/version_0/checkpoints/last.ckpt"
    main(["fit", f"--ckpt_path={last}", "--data.total_frames=96", "--import=tests.toys"])
    agent = RLModule.load_from_checkpoint(last)
    assert [part.name for part in agent.extensions] == ["rnd", "lagrangian", "lagrangian_2"]
    assert (agent.extensions[0].errors.count, agent.extensions[1].episode_cost) == (96, pytest.approx(6))
    assert agent.extensions[1].multiplier > 0 == agent.extensions[2].multiplier
    header = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()[0].split(",")
    assert {"rnd/loss", "lagrangian/multiplier", "lagrangian_2/episode_cost"} <= set(header)


def test_instances_are_stored_by_their_public_names_and_leave_the_first_weights_alone():
    agent = trained(PPO(extensions=[RND(0.5, features=3)], lr=0, **SMALL), frames=32, save="a.ckpt")
    saved = torch.load("a.ckpt")["lightning_rl"]["agent"]
    assert saved["class_path"] == "lightning_rl.PPO"
    stored = {"class": "lightning_rl.RND", "as": "instance", "scale": 0.5, "features": 3}
    assert saved["init_args"]["extensions"] == [stored]
    assert_same(PPO.load_from_checkpoint("a.ckpt"), agent)
    assert torch.equal(weights(agent.actor), weights(trained(PPO(lr=0, **SMALL), frames=32).actor))


class Forgetful(Extension):
    def on_minibatch(self, batch):
        batch["observation"] += 1


class Flat(Extension):
    def reward(self, rows):
        return rows["next", "reward"][:, 0]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: DQN(extensions=RND()), {}, "extensions must be a list"),
        (lambda: DQN(extensions=["RDN"]), {}, "extensions: there is no RDN"),
        (lambda: DQN(extensions=[nn.ReLU()]), {}, "is no Extension"),
        (lambda: DQN(extensions=[{"class": "RND", "size": 3}]), {}, "extensions: RND .*size"),
        (lambda: DQN(extensions=[RND()] * 2), {}, "RND has joined an agent already"),
        (lambda: DQN(extensions=[RandomShift()]), {}, "RandomShift needs a uint8 image"),
        (lambda: DQN(extensions=[CorrelatedNoise()]), {}, "CorrelatedNoise needs Box actions"),
        (
            lambda: SAC(extensions=["CorrelatedNoise"] * 2),
            {"env_kwargs": {"continuous": True}},
            "so does another",
        ),
        (lambda: DQN(extensions=[RND()], n_step=3), {}, "RND changes the reward of one step, but n_step"),
        (lambda: BC(extensions=[RND()]), {"offline": False}, "RND changes rewards, which BC does not"),
        (
            lambda: DQN(extensions=[Lagrangian()]),
            {"offline": True, "dataset": list(episodes(toys.Counter(), 2))},
            "Lagrangian needs an agent that acts in the env",
        ),
        (lambda: DQN(extensions=[Forgetful()]), {}, "Forgetful must return a TensorDict from on_minibatch"),
        (lambda: DQN(extensions=[Flat()]), {}, r"Flat must give rewards of the shape \[rows, 1\]"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(make, options, message):
    with pytest.raises(RLError, match=message):
        fit(make(), toys.Counter, 48, **REPLAY | options)
