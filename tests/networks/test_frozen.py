"""A frozen encoder exists once, keeps its statistics, and encodes a stored frame once."""

import functools
import os

import pytest
import torch
from torch import nn

from lightning_rl import BC, DQN, PPO, SAC, Extension, RLError, RLModule, Target
from tests import toys
from tests.helpers import (
    AGENTS,
    REPLAY,
    ROLLOUT,
    SMALL,
    Midway,
    assert_same,
    check_resume,
    data_for,
    fit,
    mostly_slow,
    tiny,
    trained,
    weights,
)


class Fixed(nn.Sequential):
    """A random encoder with dropout and batch norm, which notes how many rows it is given."""

    calls = []

    def __init__(self, space, frozen=True, width=6):
        layers = nn.Linear(space.size, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Linear(width, 6)
        super().__init__(*layers)
        self.requires_grad_(not frozen)

    def forward(self, x):
        Fixed.calls.append(len(x))
        return super().forward(x.reshape(len(x), -1).to(self[1].weight.dtype))


class Watching(Extension):
    """It could change minibatches, so no features are stored beside it."""

    def on_minibatch(self, batch):
        return batch


def frozen(key="observation", **options):
    return {"encoders": {key: {"class": Fixed, **options}}}


def encoders(agent):
    return [module for module in agent.modules() if isinstance(module, Fixed)]


def stores(data):
    return any("frozen_features" in key for key in data.buffer.sample(1).keys(True, True))


@pytest.mark.parametrize("name", mostly_slow(list(AGENTS), ["PPO", "TD3"]))
def test_it_exists_once_and_stays_as_it_is(name):
    agent, env, sizes = tiny(name, **frozen(), extensions=[{"class": "PeriodicReset", "every": 2}])
    (encoder,) = encoders(agent.build_networks(data_for(env, 1)))
    before = {key: value.clone() for key, value in encoder.state_dict().items()}
    encoder[1].train()
    fit(agent.train(), env, 64, **sizes)
    assert encoders(agent) == [encoder]
    assert_same(encoder, before)


def test_a_file_holds_it_once():
    agent = trained(SAC(**frozen(width=50_000), **SMALL), frames=4, save="a.ckpt", learning_starts=0)
    assert {"critic.encoder.parts.0.0.weight", "target.network.encoder.parts.0.0.weight"} < {
        *agent.state_dict()
    }
    assert os.path.getsize("a.ckpt") < 1.3 * weights(encoders(agent)[0]).nbytes
    assert len(encoders(RLModule.load_from_checkpoint("a.ckpt"))) == 1


@pytest.mark.parametrize(("cls", "sizes"), [(PPO, ROLLOUT), (DQN, REPLAY | {"frames_per_cycle": 32})])
def test_a_frame_is_encoded_to_act_and_once_more_in_pieces(cls, sizes):
    agent, env = cls(**frozen(), **SMALL), functools.partial(toys.Counter, length=1000)
    agent.build_networks(data_for(env, 1))
    Fixed.calls.clear()
    fit(
        agent,
        env,
        64,
        **sizes | {"microbatch_size": 8, "num_envs": 1} | ({} if cls is PPO else {"learning_starts": 0}),
    )
    assert (sum(Fixed.calls), max(Fixed.calls)) == (64 + 64 + 2, 8)  # Each chunk has a last next observation.


class Mirrors(PPO):
    def loss(self, batch):
        return super().loss(batch.clone(False).set("observation", -batch["observation"]))


class MirrorsInPlace(PPO):
    def loss(self, batch):
        batch["observation"].neg_()
        return super().loss(batch)


class MirrorsEarly(PPO):
    def prepare(self, batch, **options):
        return super().prepare(batch.clone(False).set("observation", -batch["observation"]), **options)


class MirrorsRollouts(PPO):
    def annotate(self, chunk):
        return super().annotate(chunk).set("observation", -chunk["observation"])


class MirrorsForValues(PPO):
    def annotate(self, chunk):
        mirrored = super().annotate(chunk.clone(False).set("observation", -chunk["observation"]))
        return mirrored.set("observation", chunk["observation"])


class PreparesAgain(PPO):
    def loss(self, batch):
        return super().loss(self.prepare(batch.clone(False).set("observation", -batch["observation"])))


def game(name):
    return getattr(pytest.importorskip("tests.multiagent.games"), name)()


MEMORY = {"memory": {"class": "GRU", "features": 4}, "sequence_length": 2, "burn_in": 1}
GOALS = {"encoders": {"achieved_goal": Fixed, "desired_goal": Fixed}}
#: The agent, its arguments, the data's, and whether features are stored.
CASES = {
    "rollout": (PPO, {}, {"num_envs": 2, "vectorize": "native"}, True),
    "n_step": (DQN, {"n_step": 3}, {}, True),
    "sequences": (DQN, MEMORY | {"n_step": 2}, {"priority_alpha": 0.5}, True),
    "normalised": (DQN, {"normalize_observations": True}, {}, False),
    "hindsight": (DQN, GOALS, {"env": toys.Bits, "hindsight": 0.8}, True),
    "dataset": (BC, {}, {"env": toys.Counter, "dataset": list(toys.episodes(toys.Counter(), 9))}, True),
    "team": (DQN, frozen("image") | {"n_step": 2}, {"env": functools.partial(game, "Crowd")}, True),
    "curiosity": (PPO, {"extensions": ["RND"]}, {}, True),
    "loss": (Mirrors, {}, {}, True),
    "loss in place": (MirrorsInPlace, {}, {}, True),
    "prepare": (MirrorsEarly, {}, {}, False),
    "annotate": (MirrorsRollouts, {}, {}, False),
    "values": (MirrorsForValues, {}, {}, True),
    "again": (PreparesAgain, {"share_encoder": True}, {}, True),
    "turns": (DQN, frozen("stones") | {"n_step": 2}, {"env": functools.partial(game, "Nim")}, True),
    "compiled": (DQN, {"compile": True}, {}, True),
}


@pytest.mark.parametrize("case", mostly_slow(list(CASES), [*CASES][:-2]))
def test_stored_features_teach_what_fresh_ones_do(case):
    cls, options, data, is_stored = CASES[case]
    data = {"env": "CartPole-v1"} | (ROLLOUT if cls.on_policy else {} if cls is BC else REPLAY) | data

    def run(*more):
        agent = cls(
            **frozen() | SMALL | options | {"extensions": [*options.get("extensions", ()), *more]}, lr=0.01
        )
        return stores(fit(agent, frames=64, with_trainer={"precision": "64-true"}, **data)[0]), weights(agent)

    (stored, ours), (also, fresh) = run(), run(Watching)
    assert (stored, also) == (is_stored, False)
    torch.testing.assert_close(ours, fresh, rtol=0, atol=1e-8)


def test_a_run_resumes_exactly():
    check_resume(lambda: DQN(**frozen(), **SMALL, n_step=3), "CartPole-v1", 80, 13, **REPLAY)


@pytest.mark.filterwarnings("ignore:The checkpoint is of 1 ranks")
@pytest.mark.parametrize(
    ("options", "sizes", "is_stored"),
    [({"extensions": [Watching]}, {}, False), (frozen(frozen=False), {}, False), ({}, {"num_envs": 2}, True)],
)
def test_a_resume_drops_the_features_that_would_go_stale(options, sizes, is_stored):
    trained(DQN(**frozen(), **SMALL, n_step=3), frames=48, save="a.ckpt")
    data, _ = fit(DQN(**frozen() | options, **SMALL, n_step=3), "CartPole-v1", 64, "a.ckpt", **REPLAY | sizes)
    assert stores(data) == is_stored


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_a_checkpoint_with_other_weights_for_each_network_opens_whole(cls):
    old = trained(cls(**frozen(frozen=False), **SMALL), frames=64, save="a.ckpt")
    new = cls.load_from_checkpoint("a.ckpt", **frozen())
    assert_same(new, old)
    observations = torch.randn(5, *old.spec.observation.shape)
    assert (new.predict(observations) == old.predict(observations)).all()
    resumed = trained(cls(**frozen(), **SMALL), frames=96, ckpt_path="a.ckpt")
    assert_same(resumed.critic.encoder, old.critic.encoder)
    assert_same(resumed.actor.network.encoder, old.actor.network.encoder)


def test_unfreezing_is_refused():
    thaw = Midway(lambda _, agent: agent.actor.requires_grad_(True))
    with pytest.raises(RLError, match=r"was frozen when it was made, .* cannot be unfrozen"):
        trained(DQN(**frozen(), **SMALL), thaw)


def test_other_weights_in_mid_run_are_refused_and_the_same_ones_are_not():
    def load(factor):
        def change(_, agent):
            (encoder,) = encoders(agent)
            encoder.load_state_dict({key: factor * value for key, value in encoder.state_dict().items()})

        return Midway(change)

    assert trained(DQN(**frozen(), **SMALL), load(1), frames=72).frames == 72
    with pytest.raises(RLError, match="frozen encoder's weights were changed during the fit"):
        trained(DQN(**frozen(), **SMALL), load(2))


def test_curiosity_and_targets_share_only_the_encoder():
    agent = DQN(**frozen(), **SMALL, extensions=["RND"]).build_networks(data_for("CartPole-v1", 1))
    (rnd,), shared = agent.extensions, {*encoders(agent)[0].parameters()}
    assert {*rnd.random.parameters()} & {*rnd.predictor.parameters()} == shared
    assert rnd.error({"next": {"observation": torch.randn(8, 4)}}).min() > 1e-3
    assert isinstance(agent.target, Target)
    assert {own for own, _ in agent.target.pairs()[0]} == {*agent.target.parameters()} - shared


def test_roles_share_it():
    games = pytest.importorskip("tests.multiagent.games")
    agent = PPO(**frozen("stones")).build_networks(data_for(games.Nim, 1, env_kwargs={"names": "xo"}))
    assert (len(agent.role_agents), len(encoders(agent))) == (2, 1)
