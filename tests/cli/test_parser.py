"""A checkpoint's arguments pass through jsonargparse, which must import and start nothing for them."""

import os
import pathlib
import typing

import pytest
import torch

import lightning_rl
from lightning_rl import DQN, RLDataModule, RLModule
from lightning_rl.cli.main import main
from lightning_rl.core.names import PythonObject
from tests import toys
from tests.helpers import REPLAY, SMALL, fit

TEST = ["test", "--ckpt_path=a.ckpt", "--trainer.accelerator=cpu", "--data.test_episodes=1"]


class Open(toys.Counter):
    def __init__(self, **_):
        super().__init__()


def save(**data):
    fit(DQN(**SMALL), Open, 44, **REPLAY)[1].save_checkpoint("a.ckpt")
    checkpoint = torch.load("a.ckpt")
    checkpoint["lightning_rl"]["data"]["init_args"] |= data
    torch.save(checkpoint, "a.ckpt")


def leaves(hint):
    if typing.get_origin(hint) is typing.Literal:
        return {str}
    return {leaf for part in typing.get_args(hint) for leaf in leaves(part)} or {hint}


def test_no_argument_of_ours_has_a_type_for_which_the_parser_imports():
    """It would for a class, and for `Any`, as in `dict[str, Any]`. No checkpoint's `roles` are read."""
    plain = {bool, int, float, str, dict, type(None), PythonObject}
    for name in dir(lightning_rl):
        cls = getattr(lightning_rl, name)
        if isinstance(cls, type) and issubclass(cls, (RLModule, RLDataModule)):
            hints = typing.get_type_hints(cls.__init__)
            for argument in hints.keys() - {"kwargs", "roles"}:
                assert leaves(hints[argument]) <= plain, (name, argument)


def test_a_class_path_in_a_checkpoint_is_only_data():
    pathlib.Path("unasked.py").write_text("import os; os.mkdir('ran')")
    save(env_kwargs={"a": {"class_path": "unasked.A"}, "b": "{class_path: unasked.B}"})
    main(TEST)
    assert not os.path.exists("ran")


def test_a_recorder_is_left_out_in_lightnings_form_too():
    save(wrappers=[{"class_path": "RecordVideo", "init_args": {"video_folder": "films"}}])
    with pytest.warns(UserWarning, match="RecordVideo writes files, so it is left out"):
        main(TEST)


def test_a_checkpoints_text_is_not_read_as_a_list(capsys):
    save(wrappers="[FlattenObservation]")
    with pytest.raises(SystemExit, match="2"):
        main(TEST)
    assert "error: wrappers" in capsys.readouterr().err
