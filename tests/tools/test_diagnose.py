"""The checks, on logs with chosen numbers. test_broken_runs.py has real runs."""

import pathlib

import pytest

from lightning_rl import diagnose
from lightning_rl.cli.main import main
from tests.tools.logs import FACTS, write_run

RISING, FLAT = [10, 20, 30, 80, 100, 100, 100, 100], [10, 12, 9, 11, 10, 12, 9, 11]
USUAL = {"train/return": FLAT, "train/length": 100, "data/observation_size": 2}
USUAL |= {"data/reward_min": 0, "data/reward_max": 1, "data/reward_size": 0.3}
CONSTANT = {"train/return": [-100] * 8, "data/reward_min": -1, "data/reward_max": -1}
WARM = {"facts": FACTS | {"is_warm": True}}
NO_EPISODES = {"train/return": [""] * 8, "train/length": ""}


def diagnosed(curves, usual=USUAL, **options):
    write_run("run", usual | curves, **options)
    (diagnosis,) = diagnose("run")
    return diagnosis


@pytest.mark.parametrize(
    ("curves", "options", "found"),
    [
        ({}, {}, []),
        ({"data/scout/observation_size/speed": 1e-5}, {}, ["observation scale"]),
        ({"data/observation_size": 0}, {}, []),
        ({"data/reward_size": 1e4}, {}, ["reward scale"]),
        ({"data/reward_size": 1e4}, {"normalize_rewards": "bounded"}, []),
        ({"data/reward_size": 1e4}, {"critic_head": {"class": "Atoms", "low": 0, "high": 1e6}}, []),
        ({"data/reward_size": 1e-5, "train/length": 1e6}, {}, ["reward scale"]),
        ({"data/reward_size": 1e-5}, {}, []),  # The returns show rewards that the samples missed.
        (CONSTANT, {}, ["constant rewards"]),
        (CONSTANT, {"total_frames": 1e6}, []),
        (CONSTANT, {"facts": FACTS | {"env_rewards": False}}, []),
        (CONSTANT | {"train/return": FLAT}, {}, []),  # As in CartPole.
        ({"train/return": [0] * 8}, {}, []),  # As in a game that one side wins.
        ({"train/groups_without_signal": 1}, {"group_size": 8}, ["constant rewards"]),
        (NO_EPISODES, {}, ["endless episodes"]),
        (NO_EPISODES, {"num_envs": 2}, []),
        (NO_EPISODES, {"facts": FACTS | {"ranks": 2}}, []),
        (NO_EPISODES, {"offline": True}, []),
        ({"train/length": [100] + [""] * 7}, {}, ["endless episodes"]),
        ({"critic/value": -2000}, {}, ["diverging values"]),
        ({"critic/value": -2000}, {"gamma": 0.999}, []),
        ({"critic/value": 2000, "actor/temperature": 1}, {}, []),
        ({"ppo/value_loss": 2000**2}, {}, ["diverging values"]),
        ({"train/value": 1e9, "train/entropy": 0}, {}, []),  # These are keys of the env's `info`.
        ({"ppo/entropy": 0.001}, {}, ["collapsed entropy"]),
        ({"ppo/entropy": 0.001, "train/return": RISING}, {}, []),
        ({"ppo/entropy": 0.001}, {"finished": False, "total_frames": 1e6}, []),
        ({"ppo/entropy": 0.001}, WARM, []),
        ({"ppo/entropy": 0.001, "train/return": RISING[::-1]}, WARM, ["collapsed entropy"]),
        ({"actor/entropy": -6}, {"facts": FACTS | {"continuous": 6}}, []),
        ({"actor/entropy": -6}, {"facts": FACTS | {"continuous": 1}}, ["collapsed entropy"]),
        ({"data/actions_at_bound": 0.9}, {}, ["stuck actions"]),
        ({"data/actions_at_bound": 0.9, "train/return": RISING}, {}, []),
        ({"ppo/explained_variance": -0.1}, {}, ["useless values"]),
        ({"ppo/explained_variance": -0.1, "train/return": RISING}, {}, []),
        ({"ppo/clip_fraction": 0.6}, {}, ["large steps"]),
        ({"ppo/kl": [30] + [0] * 7}, {}, ["large steps"]),
        ({"train/updates_per_frame": 0.02}, {}, ["few updates"]),
        ({"train/updates_per_frame": 0.02, "train/return": RISING}, {}, []),
        ({"train/updates_per_frame": 0.004, "train/return": RISING}, {}, ["few updates"]),
        ({"train/updates_per_frame": 0.004}, {"finished": False}, []),
    ],
)
def test_what_is_found(curves, options, found):
    assert [*diagnosed(curves, **options).findings] == found


def test_an_older_run_is_checked_as_far_as_it_can_be():
    curves = {"train/return": [1e6 * each for each in FLAT], "train/length": 10, "ppo/value_loss": 1e14}
    diagnosis = diagnosed(curves | {"ppo/entropy": 0.001}, {}, facts=None)
    assert [*diagnosis.findings] == ["reward scale", "collapsed entropy"]
    assert diagnosis.sentences()[-2:] == [
        "Not checked, since the run did not log what that needs: observation scale, useless values.",
        "Not checked, since the run did not note how many of its actions are continuous, if any: stuck "
        "actions.",
    ]


@pytest.mark.parametrize(
    ("curves", "options"),
    [({"train/return": FLAT}, {"epsilon": 0.1}), ({"train/return": RISING, "ppo/value_loss": 1}, {})],
)
def test_an_older_run_is_not_asked_for_what_could_not_count(curves, options):
    diagnosis = diagnosed(curves, {"train/length": 100}, facts=None, **options)
    assert [*diagnosis.unchecked] == ["observation scale"]


def test_the_later_part_of_a_good_run_is_not_taken_for_a_bad_one():
    diagnosis = diagnosed(CONSTANT | {"ppo/entropy": 0.001}, start=50_000)
    assert not diagnosis.findings
    assert diagnosis.unchecked["constant rewards"] == "the log before frame 50,000 is in another folder"


def test_the_command_prints_each_run(capsys):
    write_run("runs/good", USUAL)
    write_run("runs/bad", USUAL | {"data/reward_size": 12_345}, finished=False)
    main(["diagnose", "runs"])
    assert " ".join(capsys.readouterr().out.replace("\\", "/").split()) == (
        "runs/bad: PPO Env-v0, 8,000 frames, not finished - Rewards are far out of scale: about 12,000 a "
        "step, where critics expect about 1. Try to set `normalize_rewards` to true. "
        "runs/good: PPO Env-v0, 8,000 frames - Nothing looks wrong."
    )


@pytest.mark.parametrize(
    ("folder", "spoilt", "message"),
    [
        ("nowhere", None, "nowhere is not a folder"),
        ("run/metrics.csv", None, "is not a folder"),
        ("run/checkpoints", None, "No run has logged its training in run/checkpoints"),
        ("run", "session.json", "session.json is not as a run writes it"),
        ("run", "hparams.yaml", "hparams.yaml is not as a run writes it"),
    ],
)
def test_a_wrong_folder_gets_one_line(folder, spoilt, message, capsys):
    write_run("run", USUAL)
    pathlib.Path("run/checkpoints").mkdir()
    if spoilt:
        pathlib.Path("run", spoilt).write_text('{"a": [')
    with pytest.raises(SystemExit):
        main(["diagnose", folder])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
