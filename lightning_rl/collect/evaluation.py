"""Whole episodes with a frozen policy."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from lightning_rl.collect.acting import Acting
from lightning_rl.core.fields import DONE, REWARD, VALID
from lightning_rl.envs.base import Envs
from lightning_rl.envs.checks import ObservationCheck
from lightning_rl.envs.faults import Fault, InfoNames, Notices
from lightning_rl.envs.infos import Totals
from lightning_rl.envs.missing import absent, likely_meant
from lightning_rl.envs.wrappers import unscaled_rewards


@torch.no_grad()
def play(envs: Envs, acting: Acting, seeds: Sequence[int], max_steps: int, notices: Notices) -> np.ndarray:
    """Play one episode for each seed, and return them as `[episodes, columns]`: see `column_names`.

    Episodes run in rounds, one to an env, and a round waits for its slowest. Counting whichever
    episodes end first would favour short ones.

    Args:
        envs: The envs to play in.
        acting: The policy.
        seeds: One for each episode.
        max_steps: Where an episode is cut off.
        notices: Is told of the faults that allow going on.
    """
    try:
        with unscaled_rewards(envs.envs):
            return _play(envs, acting, seeds, max_steps, notices)
    except Fault as fault:
        raise _placed(fault) from fault.__cause__


def _placed(fault: Fault) -> Fault:
    return fault.placed("in an evaluation episode" + ("" if fault.env is None else f" of env {fault.env}"))


def _play(envs: Envs, acting: Acting, seeds: Sequence[int], max_steps: int, notices: Notices) -> np.ndarray:
    observations = ObservationCheck(envs.layout.spec, envs.layout.floats)
    seen = {key: acting.tensors[key][:, None] for key in envs.layout.spec.observations}
    keys, metrics = envs.layout.infos(), envs.layout.metrics
    results = np.zeros((len(seeds), 2 + len(keys)))
    acting.refresh()
    for start in range(0, len(seeds), envs.num_envs):
        episodes = results[start : start + envs.num_envs]
        envs.reset(np.resize(seeds[start : start + envs.num_envs], envs.num_envs).tolist())
        acting.forget(torch.ones(envs.num_envs, 1, dtype=torch.bool))
        going, totals = np.arange(len(episodes)), Totals(len(episodes), metrics)
        for _ in range(max_steps):
            # The last state of a finished episode is never acted on, even if the env shows it again.
            chunk = seen | {VALID: ~acting.tensors[DONE][:, None]}
            for notice in observations(chunk):
                notices.tell(_placed(notice))
            acting.act("exploit")
            envs.step()
            while envs.notices:
                if isinstance(notice := envs.notices.pop(), InfoNames):
                    notices.tell(notice)
            reward, done, *infos = (
                acting.tensors[key].cpu().numpy()[going, 0] for key in (REWARD, DONE, *keys)
            )
            episodes[going, 0] += reward
            episodes[going, 1] += 1
            for column, values in enumerate(infos, 2):
                episodes[going, column] = values
            if metrics:
                totals.add(episodes[:, -len(metrics) :])
                episodes[:, -len(metrics) :] = np.nan
            if not len(going := going[~done]):
                break
        else:
            warnings.warn(
                f"An evaluation episode was cut off at eval_max_steps={max_steps}, so its return is that of "
                "those steps. For whole episodes, raise that or give the env a time limit.",
                stacklevel=1,
            )
        if metrics:
            episodes[:, -len(metrics) :] = totals.take(...)
    wanted, given = envs.layout.info_names(), notices.info_names
    for name in (name for name in wanted if len(seeds) and name not in given):
        if likely_meant(name, wanted, given):
            raise absent(name, wanted, given)
        notices.tell(_placed(absent(name, wanted, given)))
    if not np.isfinite(results[:, 0]).all():
        raise Fault("a NaN or infinite reward")
    return results
