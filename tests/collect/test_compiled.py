"""A traceable env is stepped inside the policy's graph, with the result of the plain collector."""

import gymnasium as gym
import lightning as L
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from lightning_rl import DQN, PPO, ConfigError
from lightning_rl.collect.compiled import CompiledCollector
from tests.helpers import SMALL, check_resume, fit
from tests.internals import internals

SIZES = {"frames_per_cycle": 24, "batch_size": 24, "val_episodes": 0}


class Drift(VectorEnv):
    """Keeps its state in all the usual ways: replaced, in place, through a view, and under two names."""

    def __init__(self, num_envs=4, traceable=True, mode=AutoresetMode.SAME_STEP):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": mode, "traceable": traceable}
        self.single_observation_space = gym.spaces.Box(-99, 99, (4,))
        self.single_action_space = gym.spaces.Discrete(3)
        self.generator, self.wind = torch.Generator(), 0.0

    def reset(self, *, seed=None, options=None):
        self.generator.manual_seed(seed or 0)
        self.before = self.place = torch.rand(self.num_envs, generator=self.generator)
        self.counts = torch.zeros(self.num_envs, 2)
        self.age = self.counts[:, 0]
        return self.observe(), {}

    def observe(self):
        return torch.cat([self.place[:, None], self.before[:, None], self.counts / 10], 1)

    def step(self, actions):
        gust = torch.randn(self.num_envs, generator=self.generator) + torch.rand(self.num_envs)
        self.before, self.place = self.place, self.place + 0.3 * (actions - 1) + 0.2 * gust + self.wind
        self.counts += 1
        final, terminated, truncated = self.observe(), self.place.abs() > 1, self.age == 4
        done = terminated | truncated
        self.age.masked_fill_(done, 0)
        self.place = torch.where(done, torch.rand(self.num_envs, generator=self.generator), self.place)
        return self.observe(), -final[:, 0].abs(), terminated, truncated, {"final_obs": final, "gust": gust}

    def set_wind(self, wind):
        self.wind = wind

    def state_dict(self):
        tensors = {name: getattr(self, name).clone() for name in ("place", "before", "counts")}
        return tensors | {"random": self.generator.get_state()}

    def load_state_dict(self, state):
        self.place, self.before = state["place"], state["before"]
        self.counts.copy_(state["counts"])
        self.generator.set_state(state["random"])


class Windy(L.Callback):
    def on_train_batch_start(self, trainer, agent, *_):
        if agent.frames == 48:
            trainer.datamodule.call_envs("set_wind", 0.25)


def chunks(agent, *callbacks, **env_kwargs):
    """What a run collects. Its agent does not learn, so only acting is compiled."""
    seen = []

    def keep(chunk):
        seen.append(chunk.clone())
        seen[-1].setdefault("valid", torch.ones_like(chunk["next", "terminated"]))
        return chunk

    sizes = SIZES | {"env_kwargs": env_kwargs, "info_keys": ["gust"], "postproc": [keep]}
    sizes |= {"learning_starts": 10, "updates_per_frame": 1e-6}
    options = {"callbacks": list(callbacks), "enable_checkpointing": False}
    with pytest.warns(UserWarning, match="before any update"):
        data, _ = fit(agent, Drift, 96, with_trainer=options, **sizes)
    assert isinstance(internals(data).pipeline.source, CompiledCollector) == internals(agent).compiled
    return torch.cat(seen, 1)


def assert_alike(compiled, eager):
    assert eager["next", "terminated"].any() and eager["next", "truncated"].any()
    assert set(compiled.keys(True, True)) == set(eager.keys(True, True))
    for key, value in eager.items(True, True):
        torch.testing.assert_close(compiled[key], value, msg=str(key))


def test_it_collects_what_the_plain_collector_does():
    assert_alike(*(chunks(DQN(**SMALL, epsilon=0.5, compile=on)) for on in (True, False)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_it_follows_a_memory_and_a_call_that_changes_the_env(mode):
    options = SMALL | {"epsilon": 0.5, "memory": "GRU", "sequence_length": 4}
    assert_alike(*(chunks(DQN(**options, compile=on), Windy(), mode=mode) for on in (True, False)))


@pytest.mark.slow
def test_it_resumes_exactly():
    check_resume(lambda: PPO(**SMALL, compile=True), Drift, 120, stop=2, passes=1, **SIZES)


class Counting(Drift):
    steps = 0

    def step(self, actions):
        self.steps += 1
        return super().step(actions)


class Branching(Drift):
    def step(self, actions):
        return super().step(actions * 0 if self.place.max() > 1 else actions)


class Widening(Drift):
    def step(self, actions):
        returned = super().step(actions)
        self.before = self.before.double()
        return returned


class Filling(Drift):
    def step(self, actions):
        self.place.uniform_(generator=self.generator)
        return super().step(actions)


class OnArrays(Drift):
    def observe(self):
        return super().observe().numpy()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (Counting, "test_compiled.py, line .* assigns to steps"),
        (Branching, "branches on a tensor's value"),
        (Widening, "dtype that reset gave before"),
        (Filling, "gives its generator to uniform_"),
        (OnArrays, "returns no torch tensors"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(env, cause):
    with pytest.raises(ConfigError, match=cause):
        fit(PPO(**SMALL, compile=True), env, 48, **SIZES)
