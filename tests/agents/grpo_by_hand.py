"""A game of several turns with actions of several tokens, and GRPO's updates on it, written as loops."""

import contextlib
import copy
import statistics

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from lightning_rl import GRPO, Actor
from tests.helpers import fit, weights

WIDTH, GROUP, LR = 3, 3, 1.5
VARIANTS = {
    "grpo": {"average": "episodes", "kl_coef": 0.3, "gamma": 0.9},
    "dapo": {"clip": 0.05, "clip_high": 0.1, "drop_equal_groups": True},
    "dr": {"average": "constant", "normalize_advantages": False, "leave_one_out": True},
    "gspo": {"ratio": "action", "clip": 0.02, "kl_coef": 0.3},
}


class Talk(gym.Env):
    """A reply ends with its first 0, and one that begins with it ends the episode. Some seeds pay nothing."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.MultiDiscrete([3] * WIDTH)

    def reset(self, *, seed=None, options=None):
        self.task, self.t = seed % 3, 0
        return np.array([self.task, 0], np.float32), {}

    def step(self, action):
        self.t += 1
        ends = bool(action[0] == 0), self.t == 4
        return np.array([self.task, self.t], np.float32), float(self.task * action[0]), *ends, {}


class Reply:
    def __init__(self, logits):
        self.tokens = torch.distributions.Categorical(logits=logits)

    def sample(self):
        return self.tokens.sample()

    def mode(self):
        return self.tokens.mode

    def token_log_probs(self, action):
        return self.tokens.log_prob(action), (action == 0).cumsum(1) - (action == 0).long() == 0

    def log_prob(self, action):
        return torch.mul(*self.token_log_probs(action)).sum(1)

    def entropy(self):
        return self.tokens.entropy().mean(1)


class Speaker(Actor):
    def build(self, networks):
        self.layer = nn.Linear(2, 3 * WIDTH)

    def logits(self, observation):
        return self.layer(observation / 4)

    def forward(self, step):
        return Reply(self.logits(step["observation"]).unflatten(-1, (WIDTH, 3)))


class Adapted(Speaker):
    """Learns only an addition to a frozen layer, which it can switch off."""

    def build(self, networks):
        super().build(networks)
        self.layer.requires_grad_(False)
        self.addition, self.is_on = nn.Parameter(torch.zeros(2, 3 * WIDTH)), True

    def logits(self, observation):
        return super().logits(observation) + self.is_on * observation / 4 @ self.addition

    @contextlib.contextmanager
    def reference(self):
        self.is_on = False
        yield
        self.is_on = True


class Recording(GRPO):
    """Keeps each cycle's episodes, of all ranks."""

    def annotate(self, chunk):
        if not self.frames:
            self.notes = {"start": copy.deepcopy(self.actor), "cycles": []}
        keys = ("observation", "action", ("next", "reward"))
        own = [[[row[key] for key in keys] for row in env if row["valid"]] for env in chunk]
        everyone = [own] * self.trainer.world_size
        if len(everyone) > 1:
            torch.distributed.all_gather_object(everyone, own)
        self.notes["cycles"].append([episode for episodes in everyone for episode in episodes])
        return super().annotate(chunk)


def log_probs(actor, observation, action):
    tokens = action.tolist()
    table = actor.logits(observation).view(WIDTH, 3).log_softmax(1)
    return [table[place, token] for place, token in enumerate(tokens) if 0 not in tokens[:place]]


def loss_by_hand(actor, old, start, episodes, options):
    gamma, low = options.get("gamma", 1), options.get("clip", 0.2)
    returns = [sum(gamma**t * step[2].item() for t, step in enumerate(steps)) for steps in episodes]
    kept = []
    for i, steps in enumerate(episodes):
        group = returns[i // GROUP * GROUP :][:GROUP]
        if options.get("drop_equal_groups") and len(set(group)) == 1:
            continue
        baseline = (
            (sum(group) - returns[i]) / (GROUP - 1) if options.get("leave_one_out") else sum(group) / GROUP
        )
        advantage = returns[i] - baseline
        advantage /= statistics.stdev(group) + 1e-4 if options.get("normalize_advantages", True) else 1
        kept.append([])
        for observation, action, _ in steps:
            now, before, first = (log_probs(each, observation, action) for each in (actor, old, start))
            terms = []
            for p, b, q in zip(now, before, first, strict=True):
                r = ((sum(now) - sum(before)) / len(now) if "ratio" in options else p - b).exp()
                term = -min(r * advantage, r.clamp(1 - low, 1 + options.get("clip_high", low)) * advantage)
                terms.append(term + options.get("kl_coef", 0) * (p - b).exp() * ((q - p).exp() - (q - p) - 1))
            kept[-1].append(terms)
    turns = [terms for episode in kept for terms in episode]
    if options.get("average") == "episodes":
        return sum(sum(sum(terms) / len(terms) for terms in each) / len(each) for each in kept) / len(kept)
    return sum(map(sum, turns)) / (len(kept) * WIDTH if "average" in options else sum(map(len, turns)))


def check_updates(variant, actor=Speaker, passes=2, trainer=None, **data):
    """A fit of three cycles ends with the weights that the loops give."""
    options = VARIANTS[variant]
    agent = Recording(actor=actor(), optimizer="SGD", lr=LR, max_grad_norm=None, **options)
    sizes = {"group_size": GROUP, "num_envs": 3 * GROUP, "passes": passes} | data
    fit(agent, Talk, 10_000, None, {"max_steps": 3, "precision": "64-true"} | (trainer or {}), **sizes)
    actor, start = copy.deepcopy(agent.notes["start"]), agent.notes["start"].requires_grad_(False)
    optimizer = torch.optim.SGD(actor.parameters(), LR)
    for episodes in agent.notes["cycles"]:
        old = copy.deepcopy(actor).requires_grad_(False)
        for _ in range(passes):
            optimizer.zero_grad()
            loss_by_hand(actor, old, start, episodes, options).backward()
            optimizer.step()
    assert (weights(actor) - weights(start)).abs().max() > 0.05
    torch.testing.assert_close(weights(agent.actor), weights(actor), rtol=0, atol=1e-9)
    assert agent.frames == sum(len(steps) for episodes in agent.notes["cycles"] for steps in episodes)
    return agent
