"""Tiny envs whose right values and actions are known."""

import multiprocessing
import os
import pathlib
import signal
import subprocess
import sys
import time
import types

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def actions(continuous):
    return spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)


def episodes(env, count=300):
    """Random episodes, shaped like Minari's."""
    env.action_space.seed(0)
    for seed in range(count):
        observations, steps = [env.reset(seed=seed)[0]], []
        while not (steps and any(steps[-1][2:])):
            observation, *outcome, _ = env.step(action := env.action_space.sample())
            observations.append(observation)
            steps.append((action, *outcome))
        columns = zip(
            ("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True
        )
        yield types.SimpleNamespace(
            observations=np.array(observations), **{k: np.array(v) for k, v in columns}
        )


class Counter(gym.Env):
    """Observes its step number and pays 1 a step, for `length` steps."""

    def __init__(self, length=3, truncate=False, continuous=False):
        self.length, self.truncate = length, truncate
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = actions(continuous)

    def observe(self):
        return np.array([self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        end = self.t == self.length
        return self.observe(), 1.0, end and not self.truncate, end and self.truncate, {"t": self.t}


class Still(Counter):
    """One state and one step. With gamma 0.5 it is worth 1 if it terminates, and 2 if truncated."""

    def __init__(self, truncate, continuous):
        super().__init__(1, truncate, continuous)

    def observe(self):
        return np.ones(1, np.float32)


class Match(gym.Env):
    """Shows a random sign. The best action is 1 or 0, or if continuous half that sign."""

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.observation_space, self.action_space = spaces.Box(-1, 1, (1,)), actions(continuous)

    def observe(self):
        return np.array([self.sign], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return self.observe(), {}

    def score(self, action):
        if self.continuous:
            return 1 - 2 * abs(float(action[0]) - self.sign / 2)
        return float(action == (self.sign > 0))

    def step(self, action):
        return self.observe(), self.score(action), True, False, {}


class Cue(Match):
    """Shows the sign once, and asks for it two steps later. Without memory, 0.5 is the best."""

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.t += 1
        reward = self.score(action) if self.t == 3 else 0.0
        return np.array([self.t / 10], np.float32), reward, self.t == 3, False, {}


class Picture(Match):
    """The sign is which half of an image is lit, beside a vector that says nothing."""

    def __init__(self, shape=(6, 6, 3), continuous=False):
        super().__init__(continuous)
        self.shape = shape
        image = spaces.Box(0, 255, shape, np.uint8)
        self.observation_space = spaces.Dict(image=image, extra=spaces.Tuple([spaces.Discrete(3)]))

    def observe(self):
        image = np.zeros(self.shape, np.uint8)
        image[:, : self.shape[1] // 2] = 255 * (self.sign > 0)
        return {"image": image, "extra": (int(self.np_random.integers(3)),)}


class Masked(gym.Env):
    """Of four actions, numbered from 10, two are legal. An illegal one raises; higher pays more."""

    def __init__(self, where="info", strict=True):
        self.where, self.strict = where, strict
        self.action_space = spaces.Discrete(4, start=10)
        self.observation_space = spaces.Discrete(3)
        if where == "observation":
            self.observation_space = spaces.Dict(t=spaces.Discrete(3), legal=spaces.MultiBinary(4))

    def emit(self):
        self.legal = np.zeros(4, np.int8)
        if self.t < 2:
            self.legal[self.np_random.choice(4, 2, replace=False)] = 1
        if self.where == "info":
            return self.t, {"legal": self.legal}
        return {"t": self.t, "legal": self.legal}, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.emit()

    def step(self, action):
        if self.strict and not self.legal[action - 10]:
            raise AssertionError("illegal action")
        best = action - 10 == np.flatnonzero(self.legal).max()
        self.t += 1
        observation, info = self.emit()
        return observation, float(best), self.t == 2, False, info


class Bits(gym.Env):
    """Flip one bit a step to reach a goal. Chance almost never does."""

    def __init__(self, bits=10):
        self.bits, vector = bits, spaces.Box(0, 1, (bits,))
        self.observation_space = spaces.Dict(achieved_goal=vector, desired_goal=vector)
        self.action_space = spaces.Discrete(bits)

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved, desired, info):
        return self.compute_terminated(achieved, desired, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits)).astype(np.float32)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] = 1 - self.state[action]
        self.t += 1
        won = bool(self.compute_terminated(self.state, self.goal, {}))
        return self.observe(), won - 1.0, won, self.t == self.bits, {"is_success": won}


class Any(gym.Env):
    """Random observations from any space. It checks that each action lies in its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.3, False, {}


class Everything(gym.Env):
    """Random nested observations, with goals, masks and costs. Its info repeats each reward as `paid`."""

    def __init__(self, continuous, pixels, masked):
        goal, self.masked = spaces.Box(0, 1, (2,)), masked
        parts = {"achieved_goal": goal, "desired_goal": goal}
        parts["deep"] = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Dict(flags=spaces.MultiBinary(2))])
        parts |= {"image": spaces.Box(0, 255, (2, 6, 6), np.uint8)} if pixels else {}
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Box(2, 10, (2,)) if continuous else spaces.Discrete(3)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def emit(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        self.legal = np.arange(3) != self.np_random.integers(3)
        return self.observation_space.sample(), {"legal": self.legal, "cost": self.np_random.random()}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.emit()

    def step(self, action):
        assert self.action_space.contains(action)
        assert not self.masked or self.legal[action]
        observation, info = self.emit()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, reward, *(self.np_random.random(2) < 0.08), info | {"paid": reward}


class Faulty(Counter):
    """At its fifth step it raises, dies, hangs or gives a NaN; with `once`, one env does, once."""

    def __init__(self, fault, once=None):
        super().__init__(length=100)
        self.fault, self.once = fault, once

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.t == 5 and self.is_due():
            if self.fault == "raise":
                raise KeyError("the gearbox broke")
            if self.fault == "die":
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            if self.fault == "hang":
                time.sleep(600)
            observation = observation * np.nan if self.fault == "observation" else observation
            reward = np.inf if self.fault == "reward" else reward
        return observation, reward, *rest

    def is_due(self):
        try:
            return self.once is None or pathlib.Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False


class Odd(gym.Env):
    """Episodes of five steps. From the third on, what `odd` names replaces that part of the step.

    With `seed`, only the env that was first given that seed is odd. `then` is its observation at step 5.
    """

    def __init__(self, space, seed=None, seen=None, then=None, parts=5, **odd):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.odd, self.parts, self.then, self.wanted, self.seen = odd, parts, then, seed, seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.is_odd = self.wanted in (None, seed)
            self.observation_space.seed(seed)
            if self.seen is not None:
                self.seen.append(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        step = {"observation": self.observation_space.sample(), "reward": 1.0, "terminated": False}
        step |= {"truncated": self.t == 5, "info": {"cost": 0.0}}
        if self.t < 3 or not self.is_odd:
            return tuple(step.values())
        step |= self.odd | ({"observation": self.then} if self.then and self.t == 5 else {})
        return tuple(step.values())[: self.parts]


class WithHelpers(Counter):
    """Prints, starts a program and forks. It dies at its fifth step if `die` is set."""

    def __init__(self, die=False):
        super().__init__(length=100)
        self.die, self.helpers = die, []

    def reset(self, **options):
        if not self.helpers:
            sleep = "import time; time.sleep(60)"
            self.helpers = [subprocess.Popen([sys.executable, "-c", sleep])]
            self.helpers.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)))
            self.helpers[1].start()
            pathlib.Path("pids").write_text(" ".join(str(helper.pid) for helper in self.helpers))
            self.log = open("log", "w")  # noqa: SIM115
        return super().reset(**options)

    def step(self, action):
        print("step", file=self.log)
        print("step")
        if self.die and self.t == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def close(self):
        for helper in self.helpers:
            helper.terminate()
        if self.helpers:
            self.helpers[1].join()
            pathlib.Path("codes").write_text(f"{self.helpers[0].wait()} {self.helpers[1].exitcode}")
