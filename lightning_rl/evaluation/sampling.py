"""The best of several sampled episodes that start alike."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lightning_rl.collect.acting import Acting
from lightning_rl.collect.groups import check_alike
from lightning_rl.core.fields import Fields
from lightning_rl.envs.base import Envs
from lightning_rl.evaluation.playing import seeds_of_round


def sampled_rounds(envs: Envs, acting: Acting, seeds: Sequence[int]) -> Iterator[Sequence[int]]:
    """The seeds that the envs can play at once, each time after seeing that those decide the start."""

    def start(own: Sequence[int]) -> Fields:
        envs.reset(seeds_of_round(own, envs))
        return {key: value.clone() for key, value in acting.observed().items()}

    for first in range(0, len(seeds), envs.num_envs):
        own = seeds[first : first + envs.num_envs]
        check_alike("best_of", start(own), start(own))
        yield own


def best_results(
    envs: Envs, acting: Acting, seeds: Sequence[int], count: int, play: Callable[[Sequence[int]], np.ndarray]
) -> list[np.ndarray]:
    """For each seed, the row with the highest return among `count` calls of `play`."""
    best: list[np.ndarray] = []
    for own in sampled_rounds(envs, acting, seeds):
        results = np.stack([play(own) for _ in range(count)])
        best += list(results[results[..., 0].argmax(0), np.arange(len(own))])
    return best
