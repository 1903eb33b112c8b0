"""Tiny PettingZoo envs whose transitions or best play are known."""

import numpy as np
import pytest
from gymnasium import spaces

pettingzoo = pytest.importorskip("pettingzoo")
NUMBER = spaces.Box(-np.inf, np.inf, (1,))


def number(value):
    return np.array([value], np.float32)


class Spaces:
    metadata = {}
    seen, done = NUMBER, spaces.Discrete(2)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.done


class Simultaneous(Spaces, pettingzoo.ParallelEnv):
    """A subclass gives `observe`, and `play`, which returns the rewards. All finish after `length` steps."""

    length = 1

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.begin()
        return {a: self.observe(a) for a in self.agents}, {a: {} for a in self.agents}

    def begin(self):
        pass

    def observe(self, agent):
        return number(self.time)

    def step(self, actions):
        rewards, everyone = self.play(actions), self.agents
        self.time += 1
        is_over = self.time == self.length
        self.agents = [] if is_over else everyone
        flags = (dict.fromkeys(everyone, flag) for flag in (is_over, False))
        rewards = rewards if isinstance(rewards, dict) else dict.fromkeys(everyone, rewards)
        return {a: self.observe(a) for a in everyone}, rewards, *flags, {a: {} for a in everyone}


class Shifts(Spaces, pettingzoo.ParallelEnv):
    """Worker 0 terminates in step 2, and worker 2 joins then. A time limit ends step 4.

    Worker w sees 10 w + time, and gets that as the reward of the step that ends then.
    """

    possible_agents = ["worker_0", "worker_1", "worker_2"]

    def observe(self, agents):
        return {agent: number(10 * int(agent[-1]) + self.time) for agent in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["worker_0", "worker_1"]
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def state(self):
        return number(100 + self.time)

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = [] if self.time == 4 else ["worker_1", "worker_2"] if self.time == 2 else self.agents
        seen = self.observe({*actions, *self.agents})
        rewards = {agent: float(seen[agent][0]) * (agent in actions) for agent in seen}
        ended = {agent: agent == "worker_0" and self.time == 2 for agent in seen}
        infos = {agent: {"cost": int(agent[-1])} for agent in seen}
        return seen, rewards, ended, dict.fromkeys(seen, self.time == 4), infos


class Signal(Simultaneous):
    """The speaker sees a coin. A step later the listener hears its word, and must call the coin."""

    possible_agents, length = ["speaker_0", "listener_0"], 2

    def observation_space(self, agent):
        return spaces.Discrete(2) if agent == "speaker_0" else spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker_0" else 2)

    def begin(self):
        self.coin, self.heard = int(self.rng.integers(2)), np.zeros(3, np.float32)

    def observe(self, agent):
        return self.coin if agent == "speaker_0" else self.heard

    def play(self, actions):
        self.heard = np.eye(3, dtype=np.float32)[actions["speaker_0"]]
        return 0.5 * (self.time == 1 and actions["listener_0"] == self.coin)


class Apart(Simultaneous):
    """Two agents that see the same must choose differently."""

    possible_agents = ["twin_0", "twin_1"]

    def play(self, actions):
        return 0.5 * (actions["twin_0"] != actions["twin_1"])


class Opposed(Simultaneous):
    """Each has its own reward: left for going to -0.5, and right for going to 0.5."""

    possible_agents, done = ["left", "right"], spaces.Box(-1, 1, (1,))

    def play(self, actions):
        return {"left": -abs(actions["left"][0] + 0.5), "right": -abs(actions["right"][0] - 0.5)}


class Hidden(Simultaneous):
    """Both get a coin's value, which only the second sees."""

    possible_agents = ["blind", "seeing"]

    def begin(self):
        self.coin = self.rng.choice([-1, 1])

    def observe(self, agent):
        return number(self.coin * (agent == "seeing"))

    def play(self, actions):
        return float(self.coin)


class TwoSteps(Simultaneous):
    """The game of Rashid et al. (2018). Agent 0 picks a sure 7, or a matrix whose best is 8."""

    possible_agents, length, seen = ["agent_0", "agent_1"], 2, spaces.Discrete(3)

    def begin(self):
        self.room = 0

    def observe(self, agent):
        return self.room

    def play(self, actions):
        reward = [0, 7, [[0, 1], [1, 8]][actions["agent_0"]][actions["agent_1"]]][self.room]
        self.room = self.room or 1 + int(actions["agent_0"])
        return reward


class Recall(Simultaneous):
    """Each sees a coin of its own, and must call it two steps later."""

    possible_agents, length = ["agent_0", "agent_1"], 3

    def begin(self):
        self.coins = dict(zip(self.agents, self.rng.integers(2, size=2), strict=True))

    def observe(self, agent):
        return number((2 * self.coins[agent] - 1) * (self.time == 0))

    def play(self, actions):
        return {a: 0.5 * (self.time == 2 and actions[a] == self.coins[a]) for a in actions}


class InTurns(Spaces, pettingzoo.AECEnv):
    """A subclass gives `observe`, and `play`, which returns both rewards and whether the game is over."""

    possible_agents, is_cut = ["player_0", "player_1"], False

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, self.agents[0]
        self.begin()

    def begin(self):
        pass

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        rewards, is_over = self.play(self.agents.index(mover), action)
        self.time += 1
        self.rewards, self._cumulative_rewards[mover] = dict(zip(self.agents, rewards, strict=True)), 0
        (self.truncations if self.is_cut else self.terminations).update(dict.fromkeys(self.agents, is_over))
        self.agent_selection = self.agents[self.time % 2]
        self._accumulate_rewards()


class ThreeMoves(InTurns):
    """Player p sees 10 p + time."""

    def __init__(self, is_cut=False, names=InTurns.possible_agents):
        self.is_cut, self.possible_agents = is_cut, list(names)

    def observe(self, agent):
        return number(10 * self.possible_agents.index(agent) + self.time)

    def play(self, mover, action):
        return [(1, 2), (4, 8), (16, -32)][self.time], self.time == 2


class Trust(InTurns):
    """Both get 0.6 if the first plays safe. If it dares, they get 1 if the second does too, and else 0."""

    def observe(self, agent):
        return number(self.time)

    def play(self, mover, action):
        if mover == 0:
            return [0.6 * (action == 0)] * 2, action == 0
        return [float(action)] * 2, True


class Nim(InTurns):
    """Take one or two of 4, 5, 7 or 8 stones. The last one wins, so leave a multiple of three."""

    seen = spaces.Dict(stones=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))

    def __init__(self, names=InTurns.possible_agents):
        self.possible_agents = list(names)

    def begin(self):
        self.stones = int(self.rng.choice([4, 5, 7, 8]))

    def observe(self, agent):
        return self.look(self.stones)

    @staticmethod
    def look(stones):
        return {"stones": stones, "action_mask": np.array([stones > 0, stones > 1], np.int8)}

    def play(self, mover, action):
        self.stones -= 1 + int(action)
        assert self.stones >= 0
        return np.array([1, -1])[[mover, 1 - mover]] * (self.stones == 0), self.stones == 0


def perfect_nim(observation):
    return int(observation["stones"] % 3 == 2)


class Crowd(Spaces, pettingzoo.ParallelEnv):
    """Two roles of unlike spaces, whose agents come and go at random. Scouts have masks, in `info`."""

    possible_agents = ["scout_0", "scout_1", "scout_2", "pilot_0"]
    metadata, render_mode = {"render_fps": 5}, None

    def __init__(self, continuous=False, render_mode=None):
        self.continuous = continuous

    def observation_space(self, agent):
        image = spaces.Box(0, 255, (2, 6, 6), np.uint8)
        return spaces.Dict(image=image, at=spaces.Discrete(3, start=1)) if agent == "pilot_0" else NUMBER

    def action_space(self, agent):
        return spaces.Box(2, 4, (2,)) if agent == "pilot_0" and self.continuous else spaces.Discrete(3)

    def emit(self, agents):
        seen, self.infos = {}, {agent: {"cost": self.rng.random()} for agent in agents}
        for agent in agents:
            if agent == "pilot_0":
                image = self.rng.integers(256, size=(2, 6, 6), dtype=np.uint8)
                seen[agent] = {"image": image, "at": self.rng.integers(1, 4)}
            else:
                seen[agent] = number(self.rng.normal())
                self.infos[agent]["action_mask"] = np.arange(3) != self.rng.integers(3)
        return seen, self.infos

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, ["scout_0", "scout_1", "pilot_0"]
        return self.emit(self.agents)

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            assert agent == "pilot_0" or self.infos[agent]["action_mask"][action]
        self.time += 1
        moves = {agent: self.rng.random() < 0.15 for agent in self.possible_agents}
        everyone = [agent for agent in moves if agent in actions or (moves[agent] and self.time < 7)]
        ended = {agent: moves[agent] and agent in actions for agent in everyone}
        self.agents = [agent for agent in everyone if not ended[agent] and self.time < 7]
        rewards = {agent: -1 - float(np.sum(actions.get(agent, 0))) for agent in everyone}
        seen, infos = self.emit(everyone)
        return seen, rewards, ended, dict.fromkeys(everyone, self.time == 7), infos

    def render(self):
        return np.full((16, 16, 3), 30 * self.time, np.uint8)
