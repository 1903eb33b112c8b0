"""Agents, features and run modes in every pair. CI runs a sample; `pytest -m slow` runs the rest.

Each row trains, is stopped, resumes and acts. The resumed run must equal the unbroken one.
"""

import itertools
import json
import os
import random

import pytest

from tests.helpers import python
from tests.integration.matrix import EXTENSIONS, check

FACTORS = {
    "agent": ["PPO", "SAC", "TD3", "DQN"],
    "pixels": [None, "plain", "compact"],
    "memory": [None, "GRU", "LSTM", "Attention"],
    "collection": ["inline", "workers", "asynchronous"],
    "privileged": [False, True],
    "shared": [False, True],
    "mask": [False, True],
    "normalize": [False, True],
    "n_step": [False, True],
    "priorities": [False, True],
    "hindsight": [False, True],
    "on_disk": [False, True],
    "compile": [False, True],
    "ddp": [False, True],
    "export": [False, True],
}
FACTORS |= {name: [False, True] for name in EXTENSIONS}


def is_refused(row):
    """The combinations that docs/limits.md lists."""
    replay = any(map(row.get, ("n_step", "priorities", "hindsight", "on_disk")))
    replay |= row.get("pixels") == "compact"
    return bool(
        (row.get("agent") == "PPO" and replay)
        or (row.get("agent") == "TD3" and row.get("mask"))
        or (row.get("hindsight") and (row.get("n_step") or row.get("memory")))
        or (row.get("n_step") and any(map(row.get, ("rnd", "lagrangian", "imitation"))))
        or (row.get("shift") and not row.get("pixels", True))
        or (row.get("noise") and (row.get("mask") or row.get("agent") == "DQN"))
    )


def pairs(row):
    return set(itertools.combinations(row.items(), 2))


def cost(row):
    """Roughly its seconds of CPU time, which go mostly into compiling and into starting processes."""
    each_rank = 3 + 50 * row["compile"] + 8 * (row["collection"] != "inline")
    return (2 * (each_rank + 7) if row["ddp"] else each_rank) + 3 * row["export"]


def covering_rows():
    """Greedily, with a mild preference for cheap rows. Compiled ones come first, so that few are needed."""
    rng, rows = random.Random(0), []
    draws = ({name: rng.choice(levels) for name, levels in FACTORS.items()} for _ in range(12_000))
    pool = [(row, pairs(row)) for row in draws if not is_refused(row)]
    missing = set().union(*(covered for _, covered in pool))

    def worth(candidate):
        row, covered = candidate
        return len(covered & wanted) / cost(row) ** 0.25, len(covered & missing)

    while missing:
        wanted = {pair for pair in missing if ("compile", True) in pair} or missing
        row, covered = max(pool, key=worth)
        rows.append(row)
        missing -= covered
    return rows


ROWS = covering_rows()


def test_every_allowed_pair_is_covered():
    levels = [(name, level) for name, levels in FACTORS.items() for level in levels]
    wanted = {
        (a, b) for a, b in itertools.combinations(levels, 2) if a[0] != b[0] and not is_refused(dict([a, b]))
    }
    assert wanted == set().union(*map(pairs, ROWS))


def label(row):
    return "-".join(name if level is True else level for name, level in row.items() if level)


PLAIN = {name: levels[0] for name, levels in FACTORS.items()}
QUICK = [
    PLAIN | {"agent": "DQN", "pixels": "compact", "memory": "Attention", "n_step": True, "shift": True},
    PLAIN | {"agent": "DQN", "compile": True, "priorities": True},
    PLAIN | {"ddp": True, "normalize": True, "rnd": True, "lagrangian": True, "reset": True, "export": True},
]


@pytest.mark.parametrize(
    "row",
    QUICK
    + [pytest.param(row, marks=pytest.mark.slow) for row in ROWS]
    + [pytest.param(row | {"cuda": True}, marks=[pytest.mark.slow, pytest.mark.cuda]) for row in ROWS],
    ids=label,
)
def test_row(row):
    if row["ddp"] or row.get("cuda"):  # Deterministic mode would outlast the test.
        code = "import json, os, tests.integration.matrix as m; "
        code += f"m.check(json.loads(os.environ['ROW']), {'m.on_gpu' if row.get('cuda') else None})"
        with open("row.py", "w") as file:
            file.write(f"if __name__ == '__main__':\n    {code}\n")
        python("row.py", env=os.environ | {"ROW": json.dumps(row)}, timeout=1200)
    else:
        check(row)
    assert os.path.exists("half.ckpt")
