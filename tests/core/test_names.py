import re

import pytest

from lightning_rl import ConfigError, Extension, RLDataModule
from lightning_rl.checkpoint import arguments
from lightning_rl.core import names


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("rewards.py:good", "Did you mean rewards.good?"),
        ("./mine/rewards.py::good", "Did you mean mine.rewards.good?"),
        ("rewards:good", "Did you mean rewards.good?"),
        ("someone/model", "{class: ..., name: someone/model}"),
        ("someone/model-0.5B", "{class: ..., name: someone/model-0.5B}"),
    ],
)
def test_a_path_in_place_of_a_name_is_shown_the_right_form(name, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        names.resolve("argument", name, ())


class PassesOn(RLDataModule):
    def __init__(self, *args, note="", **kwargs):
        super().__init__(*args, **kwargs)


class Widths(Extension):
    def __init__(self, *widths):
        super().__init__()


def test_arguments_that_a_subclass_passes_on_by_position_keep_their_names():
    data = PassesOn("CartPole-v1", total_frames=8, note="a")
    assert data.arguments == {"env": "CartPole-v1", "total_frames": 8, "note": "a"}
    assert arguments.rebuild(PassesOn, arguments.record(data), {}).arguments == data.arguments


def test_arguments_that_have_no_name_are_asked_for_again():
    with pytest.raises(ConfigError, match=r"extensions was given by position.*Pass it again"):
        names.revive("extensions", names.describe(Widths(3, 4)), Extension)
