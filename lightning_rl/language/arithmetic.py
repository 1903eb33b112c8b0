"""A small task with checkable answers, to try a model and its settings on."""

import itertools
import re
from typing import Any, Literal

import numpy as np

from lightning_rl.errors import ConfigError
from lightning_rl.language.prompts import PromptEnv


def correct(reply: str, row: dict[str, Any]) -> bool:
    """Whether the last number in the reply is the answer."""
    return re.findall(r"\d+(?:\.\d+)?", reply)[-1:] == [row["answer"]]


class ArithmeticEnv(PromptEnv):
    """Asks for the sum of two numbers from 10 to 39. A reply is correct if its last number is that sum.

    Args:
        split: `train` has 650 prompts, `val` 50 and `test` 200. No pair of numbers is in two splits,
            in either order.
    """

    def __init__(self, split: Literal["train", "val", "test"] = "train") -> None:
        pairs = np.random.RandomState(0).permutation(list(itertools.combinations(range(10, 40), 2))).tolist()
        splits = {"test": pairs[:100], "val": pairs[100:125], "train": pairs[125:]}
        if split not in splits:
            raise ConfigError(f"split must be train, val or test, got {split!r}.")
        sums = [ordered for pair in splits[split] for ordered in (pair, pair[::-1])]
        sums += [[n, n] for n in range(10, 40)] if split == "train" else []
        super().__init__([{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums], correct)
