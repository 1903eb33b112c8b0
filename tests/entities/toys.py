"""Tiny envs with sets and graphs, whose right action is known."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

ITEM = spaces.Dict(value=spaces.Box(-1, 1, (1,)), colour=spaces.Discrete(2, start=1))


class Shelf(gym.Env):
    """Take items until `takes` are gone or none is left. Each pays its value times the `sign`."""

    action_space = spaces.Discrete(1)

    def __init__(self, fewest=1, most=6, takes=3, stack=False, continuous=False, wanted=None):
        self.fewest, self.most, self.takes, self.stack, self.wanted = fewest, most, takes, stack, wanted
        shelf = spaces.Sequence(ITEM, stack=stack)
        self.observation_space = spaces.Dict(shelf=shelf, sign=spaces.Box(-1, 1, (1,)))
        if continuous:
            self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count, self.sign, self.taken = rng.integers(self.fewest, self.most + 1), rng.choice([-1, 1]), 0
        self.values, self.colours = rng.uniform(-1, 1, count).astype(np.float32), rng.integers(1, 3, count)
        return self.seen()

    def seen(self):
        shelf = {"value": self.values[:, None], "colour": self.colours}
        if not self.stack:
            shelf = tuple({"value": v, "colour": c} for v, c in zip(*shelf.values(), strict=True))
        legal = self.colours == self.colours[:1]
        return {"shelf": shelf, "sign": np.float32([self.sign])}, {"legal": legal.tolist()}

    def step(self, action):
        if self.action_space.shape:  # Name the largest value.
            reward, action = -abs(action[0] - self.values.max()), 0
        else:
            assert 0 <= action < len(self.values)
            assert not self.wanted or self.colours[action] == self.colours[0]
            reward = self.sign * self.values[action]
        self.values, self.colours = np.delete(self.values, action), np.delete(self.colours, action)
        self.taken += 1
        observation, info = self.seen()
        return observation, float(reward), self.taken == self.takes or not len(self.values), False, info


class Successor(gym.Env):
    """One node is marked, and it pays 1 to point at the node that its heaviest outgoing edge leads to."""

    observation_space = spaces.Graph(spaces.Discrete(2), spaces.Box(0, 1, (1,)))
    action_space = spaces.Discrete(1)

    def __init__(self, fewest=3, most=6):
        self.fewest, self.most = fewest, most

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = self.np_random.integers(self.fewest, self.most + 1)
        ring = self.np_random.permutation(count)
        links = np.concatenate([np.stack([ring, np.roll(ring, -by)], 1) for by in (1, 2)])
        weights = np.float32([1] * count + [0] * count)[:, None]
        self.graph, self.right = (
            spaces.GraphInstance(1 * (np.arange(count) == ring[0]), weights, links),
            ring[1],
        )
        return self.graph, {}

    def step(self, action):
        return self.graph, float(action == self.right), True, False, {}


class Gives(gym.Env):
    """Shows a good observation, and then the given one."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, good, then, info=None, terminated=False):
        self.observation_space, self.good = space, good
        self.result = then, 0.0, terminated, False, info or {}

    def reset(self, *, seed=None, options=None):
        return self.good, {"legal": [True]}

    def step(self, action):
        return self.result


class Countdown(VectorEnv):
    """Env i starts with the items 1 to i + 2, and loses the last in each step. Its padding is NaN."""

    single_observation_space = spaces.Sequence(spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Discrete(1)

    def __init__(self, mode, num_envs=3):
        self.metadata, self.mode, self.num_envs = {"autoreset_mode": mode}, mode, num_envs

    def reset(self, *, seed=None, options=None):
        first = torch.tensor(seed) % 3 + 2 if isinstance(seed, list) else torch.arange(self.num_envs) + 2
        self.first = self.first if options else first
        self.left = torch.where(options["reset_mask"], self.first, self.left) if options else first
        return self.seen(), {}

    def seen(self):
        numbers = torch.arange(1, self.left.max() + 1).expand(self.num_envs, -1)
        present = numbers <= self.left[:, None]
        return {"items": numbers.float().masked_fill(~present, torch.nan)[..., None], "present": present}

    def step(self, actions):
        is_filler = self.left == 0
        assert ((actions < self.left) | is_filler).all()
        self.left, info = torch.where(is_filler, self.first, self.left - 1), {}
        done = self.left == 0
        if self.mode is AutoresetMode.SAME_STEP:
            info["final_obs"], self.left = self.seen(), torch.where(done, self.first, self.left)
        return self.seen(), actions.float(), done, torch.zeros_like(done), info
