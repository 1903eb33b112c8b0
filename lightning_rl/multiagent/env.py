"""A PettingZoo env as one Gymnasium env, whose rows `multiagent.joint` describes."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_rl.core.aliases import PlayerName
from lightning_rl.core.fields import MASK
from lightning_rl.envs import infos
from lightning_rl.envs.adapted import AdaptedEnv, Reads
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import Layout
from lightning_rl.envs.reading import Reader, number
from lightning_rl.errors import RLError
from lightning_rl.multiagent import joint
from lightning_rl.multiagent.games import Turn, about, open_game
from lightning_rl.multiagent.lineup import LineupConfig
from lightning_rl.multiagent.players import Player, Situation
from lightning_rl.multiagent.spaces import mask_key, state_reader, team_spec

#: How many steps fixed players may take in a row.
_PATIENCE = 100_000
#: How many random turns may show that a game is cooperative.
_TRIAL = 2000


class TeamEnv(AdaptedEnv):
    """A step runs to the next move of an agent that learns. Its reward is the sum over those agents.

    Fixed players move within it. All chance comes from `np_random`, so an episode can be replayed.
    Each number from `info` is reported as its mean over agents. While it `is_evaluating`, any opponent
    plays, and no past self.

    Attributes:
        lineup: Who plays whom.
    """

    description = "an env with several agents"
    refuses = ("dataset", "source", "compact_images")
    _reward: float
    _was_cut: bool
    _movers: list[PlayerName]

    def __init__(self, env: Any, config: LineupConfig, mask: str | None, reads: Reads) -> None:
        self.env, self.metadata, self._reads = env, getattr(env, "metadata", {}), reads
        self._game = game = open_game(env)
        self.lineup = config(game.agents, game.turn_based)
        game.reset(0)  # Masks and the state show only in use.
        self._state = state_reader(game) if reads.state else None
        team = team_spec(game, self.lineup, mask, self._state() if self._state else None)
        self.env_spec = joint.joint_spec(team, len(reads.stored))
        self._mask_keys = {agent: mask_key(game, (agent,), mask) for agent in game.agents}
        if game.turn_based and config.assumes_rivals(self.lineup):
            config.is_cooperative = False
            with contextlib.suppress(RLError):  # The run will meet that fault too, and say where.
                config.is_cooperative = self._shares_rewards()
            self.lineup = config(game.agents, game.turn_based)
        self._places = {agent: (role, i) for role, own in team.agents.items() for i, agent in enumerate(own)}
        self._readers = {role: Reader(Layout(spec)) for role, spec in team.specs.items()}
        self._specs = team.specs
        self._blank: dict[Any, np.ndarray] = {}
        for key, leaf in self.env_spec.observations.items():
            floats = leaf.dtype.startswith("float")
            first = leaf.bounds()[0] if not leaf.is_box else np.full(leaf.shape, key[2:] == MASK)
            self._blank[key[1:]] = first.astype(np.float64 if floats else leaf.dtype)
        self._arrays = {key: value.copy() for key, value in self._blank.items()}
        self._observation = self.env_spec.observation.assemble((), lambda key, _: self._arrays[key])

    def _shares_rewards(self) -> bool:
        """Whether random play has rewards, and ends with the same return for all who learn every time."""
        super().reset(seed=0)
        player, is_paid, turns_left = Player("A trial", "random"), False, _TRIAL
        learners = [agent for agents in self.lineup.roles.values() for agent in agents]
        self._states: dict[Any, dict[str, Any]] = {agent: {} for agent in self._game.agents}
        while turns_left > 0:
            turns, rewards = self._game.reset(int(self.np_random.integers(2**31))), []
            while (turns_left := turns_left - 1) > 0:
                rewards += [(turn.agent, turn.reward) for turn in turns]
                if not (actions := {t.agent: self._ask(player, t) for t in turns if not t.done}):
                    returns = [sum(r for who, r in rewards if who == agent) for agent in learners]
                    if not np.allclose(returns, returns[0]):
                        return False
                    is_paid |= any(reward for _, reward in rewards)
                    break
                turns = self._game.step(actions)
        return is_paid

    @property
    def variants(self) -> int:
        """Against an opponent, the learner takes each side in turn."""
        return len(self._places) if self.lineup.opponent else 1

    @property
    def metrics(self) -> dict[str, Sequence[PlayerName]]:
        """The returns that `info` has at an episode's end, and the agents over which each is summed."""
        sides = {str(agent): (agent,) for agent in self._places if self.lineup.opponent}
        return {f"{name}/return": agents for name, agents in (sides | self.lineup.roles).items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        agents, rng = [*self._places], self.np_random
        self_play, opponent = self.lineup.self_play, self.lineup.opponent
        self._players, self._rivals = self.lineup.players, set()
        if self.is_evaluating and opponent:
            playing = agents[(seed or 0) % len(agents)]
            self._players = self._players | {agent: opponent for agent in agents if agent != playing}
        elif self_play and not self.is_evaluating and rng.random() >= self_play.latest:
            self._rivals = {*agents} - {agents[rng.integers(len(agents))]}
        for key, blank in self._blank.items():
            self._arrays[key][...] = blank
        self._returns = {agent: 0.0 for agent in agents if agent not in self._players}
        self._states = {agent: {} for agent in self._game.agents}
        self._moved: set[PlayerName] = set()
        self._begin_step()
        self._run(self._game.reset(int(rng.integers(2**31))))
        # Rewards that come before the first move count towards the first step's.
        self._carried = self._reward
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._begin_step()
        self._reward, self._carried = self._carried, 0.0
        if self._movers:  # Fixed players may have ended the game before anyone else's move.
            for agent in self._movers:
                role, index = self._places[agent]
                self._actions[agent] = _at(action[role], index)
            self._moved.update(self._movers)
            self._run(self._game.step(self._actions))
        info: dict[str, Any] = {name: sum(values) / len(values) for name, values in self._reported.items()}
        info = self._other_info | info
        if self._movers:
            return self._observation, self._reward, False, False, info
        return self._observation, self._reward, not self._was_cut, self._was_cut, info | self._results()

    def _begin_step(self) -> None:
        self._reward, self._was_cut = 0.0, False
        self._told: set[PlayerName] = set()
        self._reported: dict[str, list[float]] = {}
        self._other_info: dict[str, Any] = {}
        for role in self._specs:
            for name in (joint.STATUS, joint.REWARD, joint.INFO):
                if (role, name) in self._arrays:
                    self._arrays[role, name][...] = 0

    def _run(self, turns: list[Turn]) -> None:
        """Take in turns, and let fixed players move until the game ends or another agent is to move."""
        for _ in range(_PATIENCE):
            # In the order of the turns, since an env may read its actions by position.
            self._actions: dict[Any, Any] = {}
            self._movers = []
            for turn in turns:
                player = self._players.get(turn.agent)
                if not turn.done:
                    self._actions[turn.agent] = player and self._ask(player, turn)
                    self._movers += [] if player else [turn.agent]
                if not player:
                    try:
                        self._take(turn)
                    except Fault as fault:
                        raise about(turn.agent, fault) from fault.__cause__
            if self._movers or not self._actions:
                break
            turns = self._game.step(self._actions)
        else:
            raise Fault(
                f"{_PATIENCE:,} steps in a row to fixed players", "End the episode, or give it a time limit."
            )
        if self._state:
            held, state = self._arrays[joint.GLOBAL_STATE[1:]], self._state()
            if state.shape != held.shape:
                raise Fault(f"a state() of the shape {state.shape}, after one of {held.shape}")
            held[...] = state

    def _ask(self, player: Player, turn: Turn) -> Any:
        agent, key = turn.agent, self._mask_keys[turn.agent]
        is_observed = isinstance(turn.observation, Mapping) and key in turn.observation
        source = turn.observation if is_observed else turn.info
        mask = np.asarray(source[key], bool) if key and key in source else None
        space = self.env.action_space(agent)
        return player(turn.observation, Situation(agent, mask, space, self.np_random, self._states[agent]))

    def _take(self, turn: Turn) -> None:
        agent, arrays, info = turn.agent, self._arrays, turn.info
        role, index = self._places[agent]
        read, key, is_rival = self._readers[role], self._specs[role].action_mask, agent in self._rivals
        if key and turn.done:  # Envs give a finished agent no mask, or an empty one.
            info = {key: self._blank[(role, *MASK)][index], **info}
        for leaf, value in read(turn.observation, info).items():
            value = np.asarray(value)
            if leaf == MASK and not np.count_nonzero(value):
                if not turn.done:
                    raise Fault("a turn with no legal action", "It was not stored.")
                value = ~value
            elif value.dtype.kind == "f" and not math.isfinite(value.sum()):
                raise Fault(f"a NaN or infinite {'.'.join(leaf)}", "It was not stored.")
            arrays[(role, *leaf)][index] = value
        closed = agent in self._moved and not is_rival
        status: Any = (not turn.done, closed, turn.terminated, turn.truncated, is_rival)
        if agent in self._told:  # Fixed players have moved since it finished, and it is back.
            status |= arrays[role, joint.STATUS][index]
        arrays[role, joint.STATUS][index] = status
        self._told.add(agent)
        self._moved.discard(agent)
        self._returns[agent] += turn.reward
        self._was_cut |= turn.truncated and not turn.terminated
        if closed:
            arrays[role, joint.REWARD][index] = turn.reward
        if not is_rival:
            self._reward += turn.reward
            self._take_info(info, arrays.get((role, joint.INFO)) if closed else None, index)

    def _take_info(self, info: Any, stored: np.ndarray | None, index: int) -> None:
        if self._reads.logged and isinstance(info, Mapping):
            self._other_info |= info  # So that the error about a misspelt key can name them.
        for name in self._reads.logged:
            if found := infos.find(info, name):
                value = float(number(f"info[{name!r}]", found[0]))
                self._reported.setdefault(name, []).append(value)
                if stored is not None and name in self._reads.stored:
                    stored[index, self._reads.stored.index(name)] = value

    def _results(self) -> dict[str, float]:
        own = {agent: total for agent, total in self._returns.items() if agent not in self._rivals}
        if self._rivals:
            lead = sum(own.values()) - np.mean([self._returns[a] for a in self._returns if a in self._rivals])
            self._arrays[joint.OUTCOME[1:]][:] = 1, (np.sign(lead) + 1) / 2
        found = {name: [own[a] for a in agents if a in own] for name, agents in self.metrics.items()}
        return {name: sum(totals) if totals else math.nan for name, totals in found.items()}

    def moves(self, agent: object, seed: int) -> Iterator[None]:
        player = Player("The agent", agent)
        super().reset(seed=seed)
        self._states = {name: {} for name in self._game.agents}
        turns = self._game.reset(int(self.np_random.integers(2**31)))
        yield
        while actions := {
            t.agent: self._ask(self.lineup.players.get(t.agent, player), t) for t in turns if not t.done
        }:
            turns = self._game.step(actions)
            yield

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


def _at(batch: Any, index: int) -> Any:
    if isinstance(batch, dict):
        return {name: _at(part, index) for name, part in batch.items()}
    return tuple(_at(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]
