"""The checks that say why a run may not learn, and which of its arguments to try.

A check returns a `Finding` or None, or raises `Unknown`. Good runs also show some of the symptoms, such as a
low entropy, so those count only if the return has not improved.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from lightning_rl.trainer.run_log import RunLog, Unknown

_LARGE_OBSERVATION, _LARGE_REWARD, _SMALL = 200, 100, 1e-3
#: The steps of one env after which an episode seems endless.
_ENDLESS = 5000
#: The entropy of a nearly certain choice, and of a Gaussian whose spread is 1% of the action's range.
_CERTAIN, _NARROW = 0.02, -2.5
#: Too few updates for any run, and for one that has not improved.
_HARDLY_ANY, _FEW = 50, 300
_NOT_LOGGED = "the run did not log what that needs"
_ACTIONS_UNKNOWN = "the run did not note how many of its actions are continuous, if any"

_DATA = r"data/(.+/)?"
_OBSERVATIONS = rf"{_DATA}observation_size(/.+)?"
_OBJECTIVE = r"(?!(train|val|test|data|time|schedule)/)[^/]+/(.+/)?"
_VALUES, _VALUE_LOSSES = rf"{_OBJECTIVE}value|critic/td_error", r"ppo/(.+/)?value_loss"
_ENTROPY, _TEMPERATURE = rf"{_OBJECTIVE}entropy", rf"{_OBJECTIVE}temperature"
_EARLY = (r"data/.+", r"train/(.*return|length|groups_without_signal)", _VALUES, _VALUE_LOSSES, _TEMPERATURE)


@dataclasses.dataclass(frozen=True)
class Finding:
    """Something that looks wrong with a run.

    Attributes:
        problem: What was seen, in whole sentences.
        remedies: What to try, the likeliest first. Each argument's name is between backticks.
    """

    problem: str
    remedies: list[str]

    def __str__(self) -> str:
        tries = (f"{'Or' if number else 'Try to'} {each}." for number, each in enumerate(self.remedies))
        return " ".join([self.problem, *tries])


def _rounded(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def _change(log: RunLog, verb: str, *arguments: str) -> list[str]:
    """A remedy for those of the arguments that apply to the run, if any does."""
    if "lr" in arguments and log.options.get("lr_by_part"):  # Those rates replace it.
        arguments = ("lr_by_part", *arguments)
    own = [f"`{name}`" for name in arguments if log.applies(name)]
    return [f"{verb} {', '.join(own[:-1])}{' or ' if own[1:] else ''}{own[-1]}"] if own else []


def _switch_on(log: RunLog, argument: str) -> list[str]:
    return [f"set `{argument}` to true"] if log.applies(argument) and not log.options[argument] else []


def _spread(log: RunLog) -> list[str]:
    return ["log_std"] if log.facts.get("continuous") else []


def _more_exploration(log: RunLog) -> list[str]:
    if log.options.get("learn_temperature"):  # Unset, its target has a value all the same.
        return ["raise `target_entropy`"]
    return _change(log, "raise", "entropy_coef", *_spread(log), "temperature", "epsilon", "exploration_noise")


def _mean_reward(log: RunLog) -> float | None:
    """The largest mean reward of a step that the episodes' returns show. Unlike samples, they miss none."""
    returns, lengths = log.values("train/return"), log.values("train/length")
    return float(np.abs(returns / lengths).max()) if 0 < len(returns) == len(lengths) else None


def _observation_scale(log: RunLog) -> Finding | None:
    if not log.values(f"{_DATA}reward_size").size and not log.options.get("normalize_observations"):
        raise Unknown(_NOT_LOGGED)
    for name, curve in log.matching(_OBSERVATIONS).items():
        if (size := curve.values.max()) > _LARGE_OBSERVATION or 0 < size < _SMALL:
            key = name.partition("observation_size/")[2].replace("/", ".")
            value = "all" if name in log.facts.get("integers", ()) else "true"
            can_normalize = log.applies("normalize_observations")
            return Finding(
                f"The observation{f' {key}' if key else ''} is far out of scale: it holds numbers of about "
                f"{_rounded(size)}, and networks learn best from those near 1.",
                [f"set `normalize_observations` to {value}" if can_normalize else "scale it in the env"],
            )
    return None


def _reward_scale(log: RunLog) -> Finding | None:
    # A world model reads rewards on a logarithmic scale, and an agent without a critic only compares them.
    has_critic = log.facts or log.matching(f"{_VALUES}|{_VALUE_LOSSES}")
    remedies = _switch_on(log, "normalize_rewards")
    if not (log.env_rewards and has_critic and remedies) or "rssm" in log.options:
        return None
    sampled, mean = log.values(f"{_DATA}reward_size"), _mean_reward(log)
    if sampled.size:
        size = sampled.max()
    elif mean is not None and not log.options.get("postproc"):  # Returns are logged before the postproc.
        size = mean
    else:
        raise Unknown(_NOT_LOGGED)
    head = log.options.get("critic_head")
    support = [abs(head.get(end, 0)) for end in ("low", "high")] if isinstance(head, dict) else []
    if size > max([_LARGE_REWARD, *support]) or 0 < size < _SMALL > (mean or 0):
        problem = (
            f"Rewards are far out of scale: about {_rounded(size)} a step, where critics expect about 1."
        )
        return Finding(problem, remedies)
    return None


def _constant_rewards(log: RunLog) -> Finding | None:
    if not (log.collects and log.env_rewards):
        return None
    log.require_start()
    returns, rewards = log.values("train/(.+/)?return"), log.values(f"{_DATA}reward_(min|max)")
    alike = log.values("train/groups_without_signal")
    if alike.size and alike.min() == 1:
        problem = "In every group, all episodes have had the same return"
    elif any(each.size and not np.allclose(each, each[0], 1e-6, 0) for each in (returns, rewards)):
        return None
    elif returns.size > 2 and not (log.facts.get("is_warm") and returns[0] > 0):
        problem = f"Rewards never vary: every episode has had a return of {returns[0]:g}"
    elif rewards.size and not returns.size and not rewards.any():
        problem = "Rewards never vary: they have all been 0"
    else:
        return None
    log.require_time()
    remedies = ["check that the env rewards what you want, and that chance can get there"]
    remedies += _more_exploration(log) + _change(log, "raise", "group_size")
    return Finding(f"{problem} up to frame {log.frames:,}, so nothing tells good actions from bad.", remedies)


def _endless_episodes(log: RunLog) -> Finding | None:
    if not log.collects or log.options.get("group_size"):  # Groups refuse such an env by themselves.
        return None
    ended, envs = log.curves.get("train/length"), log.options.get("num_envs", 1) * log.facts.get("ranks", 1)
    steps = int(log.frames - (ended.frames[-1] if ended else log.start)) // envs
    if steps < max(_ENDLESS, 10 * ended.values.max() if ended else 0):
        if not ended:
            raise Unknown("it is too early to tell")
        return None
    remedies = ["let the env set terminated or truncated"]
    is_single = log.options.get("vectorize") == "copies" and not log.matching("train/.+/return")
    if log.applies("env") and is_single and not log.options.get("source"):
        remedies.append("add {class: TimeLimit, max_episode_steps: 1000} to the `wrappers` of a single env")
    return Finding(
        f"No episode has ended in the last {steps:,} steps of each env. No return is logged meanwhile, and "
        "an agent that is stuck never starts again.",
        remedies,
    )


def _diverging_values(log: RunLog) -> Finding | None:
    latest = [abs(curve.values[-1]) for curve in log.matching(_VALUES).values()]
    latest += [np.sqrt(curve.values[-1]) for curve in log.matching(_VALUE_LOSSES).values()]
    if not latest:
        return None
    if not log.env_rewards:
        raise Unknown("an extension may change the rewards")
    rewards, mean = np.abs(log.values(f"{_DATA}reward_(min|max)")), _mean_reward(log)
    if not log.applies("gamma"):
        raise Unknown("the agent has no gamma")
    if not rewards.size and mean is None:
        raise Unknown(_NOT_LOGGED)
    gamma, lengths = log.options["gamma"], log.values("(train|val)/length")
    if gamma == 1 and not lengths.size:
        raise Unknown("gamma is 1 and no episode has ended")
    horizon = 1 / (1 - gamma) if gamma < 1 else lengths.max()
    if log.options.get("normalize_rewards"):
        most = 10 * horizon  # That is where they are clipped.
    else:
        returns = np.abs(log.values("(train|val)/return"))
        most = max(rewards.max(initial=mean or 0) * horizon, returns.max(initial=0))
    # SAC's values hold a bonus, of about a nat for each element of an action. New networks add some noise.
    if (temperatures := log.values(_TEMPERATURE)).size:
        most += temperatures[0] * max(log.facts.get("continuous", 0), 2) * horizon
    if max(latest) <= 10 * most + 10:
        return None
    remedies = _change(log, "lower", "lr", "gamma", "tau") + _change(log, "raise", "target_every")
    return Finding(
        f"Values diverge: the critic is off by about {_rounded(max(latest))}, and the rewards so far allow "
        f"for values of {_rounded(most)} at most.",
        remedies + _switch_on(log, "double"),
    )


def _collapsed_entropy(log: RunLog) -> Finding | None:
    for curve in log.matching(_ENTROPY).values():
        late, elements = np.median(curve.late), log.facts.get("continuous")
        if elements is None and curve.values.min() < 0:
            if not log.has_improved():
                raise Unknown(_ACTIONS_UNKNOWN)
        elif late < (_NARROW * elements if elements else _CERTAIN) and not log.has_improved():
            return Finding(
                f"The policy's entropy collapsed to {_rounded(late)} while the return has not improved, so "
                "the agent no longer tries anything new.",
                _more_exploration(log) + _change(log, "lower", "lr"),
            )
    return None


def _stuck_actions(log: RunLog) -> Finding | None:
    if not log.collects or log.applies("epsilon") or log.applies("action_mask"):  # Those two mean choices.
        return None
    if not log.facts and not log.has_improved():
        raise Unknown(_ACTIONS_UNKNOWN)
    for curve in log.matching(f"{_DATA}actions_at_bound").values():
        if (share := np.median(curve.late)) > 0.7 and not log.has_improved():
            return Finding(
                f"Actions are stuck at a bound: {share:.0%} of them are near an end of their range, and the "
                "return has not improved.",
                _change(log, "lower", "lr", *_spread(log))
                + (_change(log, "raise", "learning_starts") if not log.options.get("passes") else []),
            )
    return None


def _large_steps(log: RunLog) -> Finding | None:
    # After one leap a policy may be certain, and from then on nothing is clipped.
    leap, clipped = log.values(f"{_OBJECTIVE}kl").max(initial=0), log.values(f"{_OBJECTIVE}clip_fraction")
    if leap > max(log.facts.get("continuous", 0), 2) / 2:
        sign = f"their KL divergence reached {_rounded(leap)}"
    elif clipped.size and (share := np.median(clipped)) > 0.5:
        sign = f"{share:.0%} of the rows are clipped"
    else:
        return None
    if log.has_improved():
        return None
    remedies = _change(log, "lower", "lr", *["passes"] if log.options.get("passes", 1) != 1 else [])
    if log.options.get("target_kl", 0) is None:
        remedies.append("set `target_kl`, to 0.02 for a start")
    return Finding(f"Updates move the policy too far: {sign}, and the return has not improved.", remedies)


def _useless_values(log: RunLog) -> Finding | None:
    if log.matching(_VALUE_LOSSES) and not log.facts and not log.has_improved():
        raise Unknown(_NOT_LOGGED)
    for curve in log.matching(f"{_OBJECTIVE}explained_variance").values():
        if len(curve.values) > 2 and (share := np.median(curve.late)) < 0.05 and not log.has_improved():
            remedies = _switch_on(log, "normalize_rewards") + _change(log, "raise", "value_coef")
            if log.options.get("memory", "") is None and "memory" not in log.facts.get("refused", ()):
                remedies.append("set `memory` to GRU, if an observation does not tell all that matters")
            return Finding(
                f"Values explain nothing: the critic accounts for {max(share, 0):.0%} of the variance of its "
                "targets, and the return has not improved.",
                remedies,
            )
    return None


def _few_updates(log: RunLog) -> Finding | None:
    log.require_start()
    if (rates := log.curves.get("train/updates_per_frame")) is None:
        raise Unknown(_NOT_LOGGED)
    updates = round(rates.values @ np.diff(rates.frames, prepend=0) / log.facts.get("ranks", 1))
    if updates >= _FEW:
        return None
    if not log.is_finished:
        raise Unknown("the run has not finished")
    if updates >= _HARDLY_ANY and log.has_improved():
        return None
    if log.options.get("passes"):
        remedies = _change(log, "raise", "total_frames", "passes") + _change(log, "lower", "batch_size")
    else:
        remedies = _change(log, "raise", "total_frames", "updates_per_frame")
        if log.options.get("learning_starts", 0) > log.frames / 2:
            remedies.insert(0, "lower `learning_starts`")
    return Finding(f"Too few updates: the run made {updates}, and most tasks take thousands.", remedies)


Check = Callable[[RunLog], Finding | None]
#: The checks that a run makes by itself, the gravest first. A cause stands before its symptoms.
_GRAVE: dict[str, Check] = {
    "observation scale": _observation_scale,
    "reward scale": _reward_scale,
    "endless episodes": _endless_episodes,
    "constant rewards": _constant_rewards,
    "diverging values": _diverging_values,
}
CHECKS = _GRAVE | {
    "few updates": _few_updates,
    "large steps": _large_steps,
    "collapsed entropy": _collapsed_entropy,
    "stuck actions": _stuck_actions,
    "useless values": _useless_values,
}


@functools.cache
def is_read_early(metric: str) -> bool:
    """Whether `gravest` needs it."""
    return any(re.fullmatch(pattern, metric) for pattern in _EARLY)


def gravest(log: RunLog) -> Finding | None:
    """The first finding of those that need not wait for the run's end."""
    for check in _GRAVE.values():
        with contextlib.suppress(Unknown):
            if finding := check(log):
                return finding
    return None
