"""Train the presets for several agents, and judge each run's last checkpoint.

Run it from the checkout. Kuhn poker is judged by the package open-spiel. Options that this script does not
know go to `lightning-rl fit`.
"""

import argparse
import functools
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import lightning as L
import numpy as np

from lightning_rl import RLDataModule, RLModule

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def team_return(env: str, agent: RLModule, wrappers: Sequence[str] = ()) -> str:
    data = RLDataModule(env, wrappers=wrappers, total_frames=1, num_envs=50, test_episodes=1000, seed=12345)
    trainer = L.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    return f"return {trainer.test(agent, data, verbose=False)[0]['test/return']:.3g}"


def food_share(agent: RLModule) -> str:
    return team_return("Foraging-8x8-2p-2f-coop-v3", agent, ["TupleAgents"])


@functools.cache
def worth(board: tuple[int, ...]) -> int:
    """Of a tic-tac-toe board to the mover, whose marks are 1, if both play perfectly."""
    if any(all(board[i] == -1 for i in line) for line in LINES):
        return -1
    return max((-worth(moved(board, i)) for i in range(9) if not board[i]), default=0)


def moved(board: tuple[int, ...], square: int) -> tuple[int, ...]:
    return tuple(-1 if i == square else -mark for i, mark in enumerate(board))


def against_minimax(agent: RLModule) -> str:
    def results(board: tuple[int, ...], is_agents: bool) -> list[int]:
        if all(board) or any(all(board[i] == -1 for i in line) for line in LINES):
            return [worth(board) if is_agents else -worth(board)]
        marks = np.array(board)
        if is_agents:
            planes = np.stack([marks == 1, marks == -1], -1).reshape(3, 3, 2)
            squares = [agent.act({"observation": planes, "action_mask": marks == 0})]
        else:
            squares = [i for i in range(9) if not board[i] and -worth(moved(board, i)) == worth(board)]
        return [result for i in squares for result in results(moved(board, i), not is_agents)]

    lines = [results((0,) * 9, is_first) for is_first in (True, False)]
    return "lines lost, moving first and second: " + ", ".join(f"{r.count(-1)} of {len(r)}" for r in lines)


def has_four(pieces: np.ndarray) -> bool:
    across = pieces[:, :-3] & pieces[:, 1:-2] & pieces[:, 2:-1] & pieces[:, 3:]
    down = pieces[:-3] & pieces[1:-2] & pieces[2:-1] & pieces[3:]
    slants = [p[:-3, :-3] & p[1:-2, 1:-2] & p[2:-1, 2:-1] & p[3:, 3:] for p in (pieces, pieces[::-1])]
    return any(line.any() for line in (across, down, *slants))


def drops(own: np.ndarray, other: np.ndarray) -> dict[int, np.ndarray]:
    """The mover's pieces after each legal move."""
    after = {}
    for column, free in enumerate((~(own | other)).sum(0)):
        if free:
            after[column] = own.copy()
            after[column][free - 1, column] = True
    return after


def two_ply(observation: dict[str, np.ndarray], rng: np.random.Generator) -> int:
    """Wins if it can, and else chooses at random among the moves after which the other cannot."""
    own, other = np.moveaxis(observation["observation"].astype(bool), -1, 0)
    scores = {
        column: 1 if has_four(after) else -any(map(has_four, drops(other, after).values()))
        for column, after in drops(own, other).items()
    }
    return int(rng.choice([column for column, score in scores.items() if score == max(scores.values())]))


def connect_four_wins(agent: RLModule) -> str:
    import pettingzoo

    env, rng, shares = pettingzoo.make("aec", "classic/connect_four-v3"), np.random.default_rng(12345), []
    for opponent in (lambda seen, rng: rng.choice(np.flatnonzero(seen["action_mask"])), two_ply):
        wins = 0
        for game in range(500):
            env.reset()
            while not env.terminations[player := env.agent_selection]:
                seen = env.observe(player)
                env.step(agent.act(seen) if player == f"player_{game % 2}" else opponent(seen, rng))
            wins += env.rewards[f"player_{game % 2}"] > 0
        shares.append(wins / 500)
    return "wins {:.1%} against random, {:.1%} against two plies".format(*shares)


def exploitability(agent: RLModule) -> str:
    import pyspiel
    from open_spiel.python import policy
    from open_spiel.python.algorithms import exploitability

    table = policy.TabularPolicy(game := pyspiel.load_game("kuhn_poker"))
    known = [state.information_state_string() for state in table.states]  # A card, then the history.
    seen = np.array([3 * ["", "p", "b", "pb"].index(text[1:]) + int(text[0]) for text in known])
    table.action_probability_array[:] = agent.predict(seen)["probabilities"]
    return f"exploitability {exploitability.exploitability(game, table):.3f}"


JUDGES: dict[str, Callable[[RLModule], str]] = {
    "mappo-spread": functools.partial(team_return, "mpe/simple_spread-v4"),
    "mappo-speaker-listener": functools.partial(team_return, "mpe/simple_speaker_listener-v4"),
    "mappo-foraging": food_share,
    "qmix-foraging": food_share,
    "ppo-tictactoe": against_minimax,
    "dqn-connect-four": connect_four_wins,
    "examples/kuhn_poker.yaml": exploitability,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", choices=JUDGES, default=list(JUDGES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("lightning_logs"))
    options, extra = parser.parse_known_args()
    for preset in options.presets:
        for seed in options.seeds:
            folder, start = options.output / pathlib.Path(preset).stem / str(seed), time.perf_counter()
            command = [
                sys.executable,
                "-m",
                "lightning_rl",
                "fit",
                "--config" if "/" in preset else "--preset",
                preset,
                f"--data.seed={seed}",
            ]
            command += [f"--trainer.default_root_dir={folder}", "--data.test_episodes=0", *extra]
            subprocess.run(command, check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - start
            last = max(folder.rglob("last.ckpt"), key=lambda path: path.stat().st_mtime)
            verdict = JUDGES[preset](RLModule.load_from_checkpoint(last))
            print(f"{preset}, seed {seed}, {seconds:.0f} s: {verdict}", flush=True)


if __name__ == "__main__":
    main()
