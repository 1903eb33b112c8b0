import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import DQN, PPO, PQN, SAC, TD3, RLError
from tests import toys
from tests.helpers import REPLAY, SMALL, data_for, fit, trainer

BOX, UNBOUNDED = spaces.Box(0, 1), spaces.Box(-np.inf, np.inf)
HUGE = spaces.Box(0, 1, (100_000,))


def nested(depth):
    return spaces.Tuple([nested(depth - 1)]) if depth else BOX


class Misshapen(toys.Counter):
    def observe(self):
        return np.zeros(2)


def needs_box2d():
    raise gym.error.DependencyNotInstalled("Box2D is not installed")


gym.register("NeedsBox2d-v0", needs_box2d)


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        (PPO, "CartPol-v1", {}, "no env is registered as CartPol-v1. Did you mean CartPole-v1"),
        (PPO, "NeedsBox2d-v0", {}, r'needs the box2d extra.*pip install ".\[box2d\]"'),
        (PPO, "CartPole-v1", {"env_kwargs": {"mass": 1}}, "env_kwargs: .*'mass'"),
        (PPO, lambda: 3, {}, "env must give a Gymnasium Env"),
        (PPO, Misshapen, {}, r"observation has the shape \(2,\)"),
        (DQN, "Pendulum-v1", {}, "needs Discrete actions, but the env's are Box"),
        (TD3, "CartPole-v1", {}, r"needs Box actions, but the env's are Discrete\(2\)"),
        (SAC, lambda: toys.Any(BOX, UNBOUNDED), {}, r"Box\(-inf, inf.*finite bounds"),
        (TD3, lambda: toys.Any(BOX, UNBOUNDED), {}, r"Box\(-inf, inf.*finite bounds"),
        (
            PPO,
            lambda: toys.Any(spaces.Dict(note=spaces.Text(3)), BOX),
            {},
            "observation.note is a Text.*FilterObs",
        ),
        (PPO, lambda: toys.Any(nested(17), BOX), {}, "more than 16 levels"),
        (PPO, "CartPole-v1", {"num_envs": 0}, "num_envs must be a whole number"),
        (PPO, "CartPole-v1", {"batch_size": 1.5}, "batch_size must be a whole number"),
        (PPO, "CartPole-v1", {"num_envs": 3, "frames_per_cycle": 64}, "multiple of num_envs=3"),
        (PPO, "CartPole-v1", {"batch_size": 4096}, "batch_size=4096 exceeds frames_per_cycle"),
        (PPO, "CartPole-v1", {"buffer_size": 10}, "buffer_size does not apply to PPO"),
        (DQN, "CartPole-v1", {"priority_beta": 1}, "priority_beta does not apply without priority_alpha"),
        (DQN, "CartPole-v1", {"workers": 1, "max_lag": 4}, "max_lag does not apply without asynchronous"),
        (DQN, "CartPole-v1", {"worker_timeout": 5}, "worker_timeout does not apply without workers"),
        (DQN, "CartPole-v1", {"worker_restarts": 1}, "worker_restarts does not apply without workers"),
        (PQN, "CartPole-v1", {"asynchronous": True}, "PQN is on-policy"),
        (PPO, "CartPole-v1", {"workers": 2}, "workers=2 needs at least as many envs"),
        (PPO, "CartPole-v1", {"workers": 1, "vectorize": "native"}, "env gives a vector env"),
        (DQN, "CartPole-v1", {"passes": 2}, "passes does not apply to DQN"),
        (DQN, "CartPole-v1", {"buffer_size": 10}, "must hold learning_starts=100"),
        (DQN, "CartPole-v1", {"hindsight": 0.8}, "hindsight needs a single goal env"),
        (DQN, "CartPole-v1", {"compact_images": True}, "has no uint8 image"),
        (DQN, "CartPole-v1", {"action_mask": "legal"}, "neither observation nor info has 'legal'"),
        (lambda: DQN(n_step=2), toys.Bits, {"hindsight": 0.8}, "cannot be combined with n_step"),
        (lambda: DQN(memory="GRU"), "CartPole-v1", {"batch_size": 20}, "sequence_length=16"),
        (lambda: DQN(actor_keys=["imag"]), toys.Picture, {}, "no key 'imag'.*Did you mean image"),
        (lambda: DQN(gamma=2), "CartPole-v1", {}, "gamma must be a number from 0 to 1"),
        (lambda: DQN(lr=-1), "CartPole-v1", {}, "lr must be a number"),
        (lambda: DQN(lr={"begin": 1}), "CartPole-v1", {}, "lr takes start, end"),
        (lambda: DQN(lr={"start": "1e-3"}), "CartPole-v1", {}, "start must be a number"),
        (lambda: DQN(optimizer="Adamm"), "CartPole-v1", {}, "optimizer: there is no Adamm. Did you"),
        (lambda: PPO(n_step=2), "CartPole-v1", {}, "n_step does not apply"),
        (DQN, "CartPole-v1", {"postproc": [lambda td: None]}, r"postproc\[0\].*got NoneType"),
        (DQN, "CartPole-v1", {"postproc": [lambda td: td[0]]}, "must keep the batch size"),
        (DQN, "CartPole-v1", {"postproc": [lambda td: td.exclude("action")]}, "dropped the key action"),
        (DQN, "CartPole-v1", {"postproc": [lambda td: td.set("action", td["action"] / 2)]}, "changed action"),
        (
            DQN,
            "CartPole-v1",
            {"postproc": [lambda td: td.set("x", td["observation"] / 0)]},
            r"postproc\[0\].*NaN",
        ),
    ],
)
def test_one_line_that_names_the_cause(agent, env, options, message):
    with pytest.raises(RLError, match=message) as caught:
        fit(agent(), env, 200, **options)
    assert "\n" not in str(caught.value)


def test_a_buffer_larger_than_memory():
    with pytest.raises(RLError, match="buffer_size: the replay buffer on cpu needs 80,00"):
        fit(SAC(**SMALL), lambda: toys.Any(HUGE, BOX), 1e8, buffer_size=1e8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16-true"}, "would round rewards"),
        ({"gradient_clip_val": 1}, "max_grad_norm"),
        ({"accumulate_grad_batches": 2}, "batch_size.*microbatch_size"),
    ],
)
def test_trainer_options_that_cannot_work(options, message):
    with pytest.raises(RLError, match=message):
        fit(PPO(), "CartPole-v1", 10, with_trainer=options)


@pytest.mark.parametrize("what", ["observation", "reward"])
@pytest.mark.parametrize("cycle", [2, 20])
def test_bad_numbers_are_refused_before_they_are_stored(what, cycle):
    made = iter([toys.Counter(100), toys.Faulty(what)])
    data = data_for(lambda: next(made), 200, num_envs=2, frames_per_cycle=cycle)
    with pytest.raises(RLError, match=f"NaN or infinite {what}, in env 1 at frame 10"):
        trainer().fit(DQN(), data)
    assert len(data.buffer) == (8 if cycle == 2 else 0)


def test_a_non_finite_loss_leaves_the_last_good_checkpoint():
    class Diverging(DQN):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss * (torch.nan if self.frames >= 100 else 1), metrics

    saver = ModelCheckpoint(filename="last")
    with pytest.raises(RLError, match="critic loss or its gradient is not finite at frame 104"):
        options = {"with_trainer": {"callbacks": [saver]}, "frames_per_epoch": 20}
        fit(Diverging(**SMALL), "CartPole-v1", 200, **options, **REPLAY)
    agent = Diverging.load_from_checkpoint(saver.best_model_path)
    assert agent.frames == 100
    assert all(parameter.isfinite().all() for parameter in agent.parameters())


def test_act_checks_its_input():
    agent = DQN(**SMALL)
    with pytest.raises(RLError, match="no networks yet"):
        agent.act(np.zeros(4))
    fit(agent, "CartPole-v1", 60, **REPLAY)
    with pytest.raises(RLError, match=r"shape \(2, 4\)"):
        agent.act(np.zeros((2, 4)))
    with pytest.raises(RLError, match="NaN"):
        agent.act(np.full(4, np.nan))
