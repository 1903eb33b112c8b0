import re

import pytest

from lightning_rl import ConfigError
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
