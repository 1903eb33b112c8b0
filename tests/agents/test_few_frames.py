"""What is particular to XQC, TD-MPC2 and DreamerV3. The tests of every agent cover them too."""

import pathlib

import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger

from lightning_rl import (
    DQN,
    SAC,
    TDMPC2,
    XQC,
    DreamerV3,
    ImaginationRecorder,
    RandomShift,
    RLError,
    by_observation,
    collect_dataset,
    export,
)
from lightning_rl.core.fields import to_tensordict
from lightning_rl.core.ranks import Ranks
from tests import toys
from tests.helpers import (
    AGENTS,
    MODEL_BASED,
    REPLAY,
    able,
    assert_same,
    built,
    check_resume,
    data_for,
    fit,
    mlp,
    score,
    tiny,
    weights,
)

FAST = {"lr": {"start": 1e-2, "end": 1e-3}}


def sequences(agent, data, rows):
    return agent.prepare(to_tensordict(next(data.buffer.minibatches(rows, 1, agent.device))))


def lengths(module):
    layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    return torch.cat([layer.weight.detach().norm(dim=1) for layer in layers])


def test_weight_norm_holds_in_any_agent():
    xqc, env, sizes = tiny("XQC", lr=0.1)
    fit(xqc, env, 64, **sizes)
    normed, plain = (DQN(network=mlp(weight_norm=flag), lr=0.1) for flag in (True, False))
    for agent in (normed, plain):
        fit(agent, "CartPole-v1", 64, **REPLAY)
    assert all(np.allclose(lengths(part), 1, atol=1e-5) for part in (xqc.actor, xqc.critic, normed.actor))
    assert not np.allclose(lengths(plain.actor), 1, atol=0.3)


def test_xqcs_target_normalises_by_the_batch_as_its_critic_does():
    agent, env, sizes = tiny("XQC", tau=1.0)
    batch = agent.prepare(fit(agent, env, 64, **sizes)[0].buffer.sample(16))
    _, own = agent.critic.jointly(batch, batch["action"], batch["next"], -batch["action"])
    assert torch.allclose(agent.td_values(batch, -batch["action"])[1], own, atol=1e-6)
    assert not torch.allclose(agent.target(batch["next"], -batch["action"]), own, atol=1e-2)


class Prize(toys.Counter):
    """Pays `size` on the last of 64 steps, and shows when that step has come."""

    def __init__(self, size=30.0):
        super().__init__(64, continuous=True)
        self.size = size

    def observe(self):
        return np.array([self.t == 63], np.float32)

    def step(self, action):
        observation, _, end, *rest = super().step(action)
        return observation, self.size * end, end, *rest


# One return in 64 is 30 and the others 0, so their deviation is 30 sqrt(63) / 64.
@pytest.mark.parametrize(("scaling", "value"), [({}, 30), ({"normalize_rewards": True}, 5 * 3.7206)])
def test_a_rare_reward_fits_xqcs_atoms_only_if_bounded(scaling, value):
    agent = XQC(hidden=[8], critic_hidden=[32], gamma=0.5, lr={"start": 3e-2, "end": 1e-2}, **scaling)
    fit(agent, Prize, 384, batch_size=256, learning_starts=128, frames_per_cycle=64)
    assert agent.predict({"observation": torch.ones(1, 1)})["q"].item() == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(
    ("env", "scale"),
    # The counter's returns are 1, 1.5 and 1.75: 5.6 deviations at most, or with one step none at all.
    [(lambda: Prize(-30.0), 5 / 30), (toys.Counter, 5 / 1.75), (lambda: toys.Counter(1), 5)],
)
def test_any_agent_can_bound_its_returns(env, scale):
    agent = (SAC if env().action_space.shape else DQN)(hidden=[4], gamma=0.5, normalize_rewards="bounded")
    fit(agent, env, 192, learning_starts=180, batch_size=8)
    assert agent.reward_normalizer.scale.item() == pytest.approx(scale)


def test_the_bound_leaves_spread_returns_alone_and_outlasts_a_checkpoint():
    first, second = (XQC().reward_normalizer for _ in range(2))
    first.observe(torch.tensor([-8.0, 8.0]))
    first.commit(Ranks())
    assert first.scale.item() == pytest.approx(1 / 8)
    second.load_state_dict(first.state_dict())
    second.observe(torch.zeros(198))  # The deviation falls to 0.8.
    second.commit(Ranks())
    assert second.scale.item() == pytest.approx(5 / 8)


def test_the_defaults_have_the_published_sizes():
    def millions(agent, observation):
        built(agent, observation, spaces.Box(-1, 1, (6,)))
        return sum(p.numel() for p in agent.parameters() if p.requires_grad) / 1e6

    states = spaces.Box(-1, 1, (24,))
    assert millions(XQC(), states) == pytest.approx(2, rel=0.1)
    assert millions(TDMPC2(), states) == pytest.approx(5, rel=0.1)
    assert millions(DreamerV3(), spaces.Box(0, 255, (64, 64, 3), np.uint8)) == pytest.approx(12, rel=0.2)


class Known(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_a_plans_return_on_a_known_model():
    """z counts the steps. The reward is 10 a + z, a step with a < 0 terminates, and Q is 100 z."""
    agent = built(tiny("TDMPC2", gamma=0.5)[0], spaces.Box(0, 1), spaces.Box(-1, 1))
    model, logits = agent.actor, lambda value: agent.head.encode(value).log()
    model.outcome = Known(lambda z, a: torch.cat([logits(10 * a + z[..., :1]), -a], -1))
    model.critic = Known(lambda z, a: logits(100 * z[None, ..., :1]))
    model.step = lambda z, a: z + 1
    plans = torch.tensor([[0.5, 1.0], [0.5, -1.0], [-0.5, 1.0]])[None, ..., None]
    wanted = [5 + 11 / 2 + 200 / 4, 5 - 9 / 2, -5]
    assert model.returns(torch.zeros(1, 1, 16), plans)[0].tolist() == pytest.approx(wanted, rel=1e-4)


def test_the_next_plan_starts_from_the_rest_of_the_last():
    starts = []

    def planner(horizon, size):
        def plan(value, propose, mean, explore):
            starts.append(mean.flatten().tolist())
            return torch.tensor([[[0.25], [0.5], [-1.0]]]), 0 * mean

        return Known(plan)

    agent, state = (
        built(tiny("TDMPC2", horizon=3, planner=planner)[0], spaces.Box(0, 1), spaces.Box(0, 8)),
        {},
    )
    assert [agent.act([0.0], state=own).item() for own in (state, state, {})] == [5, 5, 5]
    assert starts == [[0, 0, 0], [0.5, -1, 0], [0, 0, 0]]


def test_an_unroll_starts_again_with_each_episode():
    agent, _, sizes = tiny("TDMPC2", horizon=3)
    data, _ = fit(agent, lambda: toys.Counter(2, continuous=True), 48, **sizes | {"batch_size": 15})
    batch = sequences(agent, data, 90)
    batch = batch[batch["weight"].all(1).squeeze(-1)]
    z, _, predicted, weight = agent.unroll(batch)
    firsts = batch["observation"][:, 0, 0].tolist()
    assert {*firsts} == {0, 1}
    assert weight.squeeze(-1).tolist() == [[1, 1, 0.5] if first else [1, 0.5, 1] for first in firsts]
    wanted = torch.where(batch["restart"], agent.actor.encode(batch), predicted.roll(1, 1))
    assert torch.equal(z, wanted)


def test_dreamer_learns_on_the_states_that_it_acted_on(monkeypatch):
    """With the likeliest latents in place of drawn ones, replaying an episode gives its stored states."""
    agent, _, sizes = tiny("DreamerV3", lr=0, sequence_length=8)
    agent.build_networks(data_for(env := "CartPole-v1", 1, **sizes))
    draw = agent.actor.rssm._draw
    monkeypatch.setattr(agent.actor.rssm, "_draw", lambda log_probs, sample: draw(log_probs, False))
    data, _ = fit(agent, env, 100, **sizes | {"learning_starts": 96, "env_kwargs": {"max_episode_steps": 5}})
    batch = sequences(agent, data, 160)
    states, _ = agent.actor.observe(steps := by_observation(batch))
    rows = agent.prepare(data.buffer.sample(4000))
    after = agent.actor.perceive(rows, sample=False)
    same = (steps["observation"].flatten(0, 1)[:, None] == rows["observation"]).all(-1)
    found = same.any(1)  # Not the final observations, on which nobody acts.
    assert 100 < found.sum() < len(found)
    assert torch.allclose(states.flatten(0, 1)[found], after[same.int().argmax(1)[found]], atol=1e-5)


def test_dreamers_actor_and_imagined_critic_leave_the_world_model_alone():
    agent, env, sizes = tiny("DreamerV3", **FAST)
    _, metrics = agent.loss(sequences(agent, fit(agent, env, 64, **sizes)[0], 16))
    parts = {"rssm": agent.actor.rssm, "actor": agent.actor.actor, "critic": agent.critic}

    def moved(loss):
        def moves(part):
            found = torch.autograd.grad(loss, [*part.parameters()], retain_graph=True, materialize_grads=True)
            return any(gradient.any() for gradient in found)

        return {name for name, part in parts.items() if moves(part)}

    found = {name: moved(metrics[f"{name}_loss"]) for name in ("actor", "critic", "replay", "reward")}
    assert found == {
        "actor": {"actor"},
        "critic": {"critic"},
        "replay": {"critic", "rssm"},
        "reward": {"rssm"},
    }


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


class Answered(toys.Cue):
    """Its final observation shows the sign again, too late to act on, so a model has reason to keep it."""

    def step(self, action):
        observation, reward, end, *rest = super().step(action)
        return self.observe() / 2 if end else observation, reward, end, *rest


@pytest.mark.slow
def test_dreamer_remembers():
    agent, sizes = able("DreamerV3", free_nats=0.1, sequence_length=12)  # The sign is worth 0.7 nats.
    assert score(agent, Answered, 1300, **sizes | {"batch_size": 192}) == 1


@pytest.mark.slow
def test_dreamer_learns_from_pictures_and_films_what_it_expects():
    from imageio.v2 import mimread
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent, _, sizes = tiny("DreamerV3", **FAST)
    options = {"callbacks": [ImaginationRecorder(context=1)], "logger": (logger := TensorBoardLogger("logs"))}
    sizes |= {"batch_size": 32, "learning_starts": 200, "val_episodes": 20}
    _, trainer = fit(agent, lambda: toys.Picture((9, 8, 3)), 1000, None, options, **sizes)
    assert trainer.callback_metrics["val/return"] == 1
    path = pathlib.Path(logger.log_dir, "videos/imagined-image-1000.gif")
    real, imagined = np.split(mimread(path)[-1][..., :3].astype(int), 2, 1)
    assert real.shape == (72, 64, 3)
    assert real.mean() > 100  # This episode's picture is the lit one.
    assert np.abs(real - imagined).mean() < 20
    (event,) = EventAccumulator(logger.log_dir).Reload().Images("imagined/image")
    assert (event.step, event.encoded_image_string) == (1000, path.read_bytes())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # MLflow's and SQLAlchemy's own.
def test_mlflow_gets_the_film(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger("rl", tracking_uri=f"sqlite:///{(tmp_path / 'mlflow.db').as_posix()}")
    agent, _, sizes = tiny("DreamerV3")
    options = {"callbacks": [ImaginationRecorder(context=1)], "logger": logger, "enable_checkpointing": False}
    fit(agent, lambda: toys.Picture((9, 8, 3)), 48, None, options, val_episodes=1, **sizes)
    (film,) = logger.experiment.list_artifacts(logger.run_id, "videos")
    assert film.path == "videos/imagined-image-48.gif"
    assert film.file_size > 100


def test_filming_leaves_training_alone():
    def run(*callbacks):
        agent, _, sizes = tiny("DreamerV3", extensions=[RandomShift()])
        env = lambda: toys.Any(spaces.Box(0, 255, (2, 13, 14), np.uint8), spaces.Box(0, 3, (2, 2)))  # noqa: E731
        options = {"callbacks": list(callbacks), "enable_checkpointing": False}
        fit(agent, env, 56, None, options, val_episodes=1, frames_per_epoch=48, **sizes)
        return agent

    assert_same(run(ImaginationRecorder()), run())
    assert len([*pathlib.Path("videos").glob("imagined-observation-*.gif")]) == 2


@pytest.mark.parametrize("name", MODEL_BASED)
def test_lr_by_part_finds_the_parts_of_a_model(name):
    def run(**options):
        agent, env, sizes = tiny(name, **options)
        fit(agent, env, 56, **sizes)
        model = agent.actor
        return [
            weights(part)
            for part in (model.encoder, model.actor, getattr(model, "critic", None) or agent.critic)
        ]

    first = run(lr=0)
    for number, part in enumerate(("encoder", "actor", "critic")):
        same = [torch.equal(*pair) for pair in zip(first, run(lr_by_part={part: 0}), strict=True)]
        assert same[number]
        assert not all(same)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_export(name):
    agent, env, sizes = tiny(name, **FAST)
    fit(agent, env, 64, **sizes)[1].save_checkpoint("a.ckpt")
    for path in ("a.pt2", "a.onnx"):
        if name == "TDMPC2":
            with pytest.raises(RLError, match=r"TDMPC2 only with planner=None.*--simplify"):
                export("a.ckpt", path)
        export("a.ckpt", path, simplify=name == "TDMPC2")  # It compares the file with `act`.
    if name == "TDMPC2":
        seen = torch.randn(4, 3)
        (action,) = torch.export.load("a.pt2").module()(seen)
        assert torch.allclose(action, agent.actor({"observation": seen}).mode(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_BASED)
def test_workers_datasets_and_warm_starts(name, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def run(frames=64, agent_options=(), **options):
        agent, env, sizes = tiny(name, **dict(agent_options))
        fit(agent, env, frames, **sizes | options)[1].save_checkpoint("a.ckpt")
        return agent

    assert_same(run(num_envs=2, workers=1), source := run(num_envs=2))
    collect_dataset("a.ckpt", "played-v0", episodes=2)
    warm = run(agent_options={"init_from": "a.ckpt", "lr": 0})
    assert torch.equal(weights(warm.actor), weights(source.actor))
    first = weights(run(agent_options={"lr": 0}))
    with_dataset = weights(run(dataset="played-v0"))
    assert not torch.equal(with_dataset, first)
    assert not torch.equal(with_dataset, weights(run()))
    asynchronous = run(200, asynchronous=True, workers=1)
    assert asynchronous.frames == 200
    assert not torch.allclose(weights(asynchronous), first, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "env", "data", "message"),
    [
        ("TDMPC2", {"n_step": 3}, "Pendulum-v1", {}, "n_step does not apply to TDMPC2"),
        ("TDMPC2", {"sequence_length": 8}, "Pendulum-v1", {}, "sequence_length does not apply"),
        ("TDMPC2", {"latent": 20}, "Pendulum-v1", {}, "latent must be a multiple of 8"),
        ("TDMPC2", {}, "CartPole-v1", {}, "needs Box actions"),
        ("DreamerV3", {"memory": "GRU"}, "CartPole-v1", {}, "memory does not apply to DreamerV3"),
        ("DreamerV3", {"rssm": {"class": "RSSM", "size": 3}}, "CartPole-v1", {}, "rssm: RSSM .*'size'"),
        ("DreamerV3", {}, toys.Masked, {"action_mask": "legal"}, "action_mask: DreamerV3 cannot"),
        ("DreamerV3", {}, "CartPole-v1", {"priority_alpha": 0.5}, "priority_alpha needs"),
        (
            "DreamerV3",
            {},
            "CartPole-v1",
            {"with_trainer": {"callbacks": [ImaginationRecorder()]}},
            "uint8 image",
        ),
        (
            "DQN",
            {},
            "CartPole-v1",
            {"with_trainer": {"callbacks": [ImaginationRecorder()]}},
            "needs DreamerV3",
        ),
        ("XQC", {}, "CartPole-v1", {}, "XQC needs Box actions"),
        ("XQC", {"normalize_rewards": "bound"}, "Pendulum-v1", {}, "True, False or 'bounded', got 'bound'"),
        ("XQC", {"critic_network": "SimBa"}, "Pendulum-v1", {}, "critic_hidden does not apply"),
    ],
)
def test_refusals(name, options, env, data, message):
    with pytest.raises(RLError, match=message):
        fit(tiny(name, **options)[0], env, 64, **REPLAY | data)


@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_with_the_users_optimizer_and_with_priorities(name):
    cls, _, options = AGENTS[name]

    class Mine(cls):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    _, env, sizes = tiny(name)
    agent = Mine(**options)
    first = weights(agent.build_networks(data_for(env, 1, **sizes)).actor)
    fit(agent, env, 56, **sizes | ({} if cls is DreamerV3 else {"priority_alpha": 0.5}))
    assert not torch.equal(weights(agent.actor), first)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["XQC", *MODEL_BASED])
def test_several_agents_resume_exactly(name):
    pytest.importorskip("mpe2")
    sizes = REPLAY | {"env_kwargs": {"continuous_actions": AGENTS[name][1]}}
    check_resume(lambda: tiny(name)[0], "mpe/simple_speaker_listener-v4", 80, stop=14, **sizes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*DISPLAY")
def test_a_control_suite_task_by_name_resumes_exactly():
    pytest.importorskip("dm_control")
    sizes = REPLAY | {"action_repeat": 50, "num_envs": 2}  # Episodes of 20 frames.
    check_resume(lambda: tiny("XQC")[0], "dm_control/walker-walk-v0", 72, stop=13, **sizes)
