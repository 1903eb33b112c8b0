"""What the user wrote is what the env gets: from YAML, flags, Python and a checkpoint alike."""

import pathlib

import pytest
import yaml
from hypothesis import Phase, example, given, settings, strategies as st

from lightning_rl import DQN, RLCLI
from lightning_rl.checkpoint.arguments import KINDS
from lightning_rl.cli.main import main
from lightning_rl.core import configs, names
from tests import toys
from tests.helpers import REPLAY, SMALL, fit
from tests.internals import internals

TRICKY = [
    "007",
    "1e3",
    "1_0",
    "12:30",
    "0x1F",
    ".inf",
    "null",
    "no",
    "",
    " a",
    "a: b",
    "#",
    "2020-01-01",
    "=",
]
TRICKY += ["class", "as", "unstored", "class_path", "init_args", "os.mkdir", "a+", "${x}", "é\n"]
TEXT = st.sampled_from(TRICKY) | st.text(max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT
KEYS = st.integers() | TEXT | st.tuples(st.integers(), st.integers())
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=8,
)
HARD = {3: 10.0, "limit": float("inf"), "size": (2, (3,)), "zip": "01234", "e": "1e3", "big": 1e17}
HARD |= {"who": {"class": "os.mkdir", "as": "factory"}, "what": {"class_path": "a.B"}, "x": {"unstored": 1}}
BASE = ["--model=DQN", f"--data.env={__name__}.Shop", "--data.total_frames=8", "--trainer.accelerator=cpu"]
BASE += ["--trainer.logger=false"]


class Shop(toys.Counter):
    given = None

    def __init__(self, **given):
        super().__init__()
        Shop.given = given


def received(*words):
    Shop.given = None
    internals(RLCLI(args=[*BASE, *words], run=False).datamodule).factory(1)
    return repr(Shop.given)


@settings(max_examples=400)
@given(VALUES)
@example(HARD)
def test_values_survive_yaml_and_a_checkpoints_form(value):
    assert repr(configs.parse(configs.dump(value))) == repr(value)
    assert repr(configs.parse_option(configs.dump([value], line=True))) == repr([value])
    assert repr(names.revive("value", names.describe(value), KINDS)) == repr(value)


@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])  # Shrinking would take minutes.
@given(st.lists(VALUES, min_size=6, max_size=6))
@example(HARD)
def test_values_reach_the_env_by_every_road(tmp_path_factory, value):
    folder, wanted = tmp_path_factory.mktemp("roads"), repr({"value": value})
    (path := folder / "c.yaml").write_text(configs.dump({"data": {"env_kwargs": {"value": value}}}))
    assert received(f"--config={path}") == wanted
    assert received(f"--data.env_kwargs.value={configs.dump(value, line=True)}") == wanted
    _, trainer = fit(DQN(**SMALL), Shop, 44, env_kwargs={"value": value}, **REPLAY | {"test_episodes": 1})
    assert repr(Shop.given) == wanted
    trainer.save_checkpoint(folder / "a.ckpt")
    Shop.given, quiet = None, [f"--trainer.default_root_dir={folder}", "--trainer.accelerator=cpu"]
    main(["test", f"--ckpt_path={folder / 'a.ckpt'}", *quiet])
    assert repr(Shop.given) == wanted
    saved = configs.read(str(next(folder.rglob("config.yaml"))))
    assert repr(saved["data"]["init_args"]["env_kwargs"]) == wanted


@pytest.mark.parametrize(
    ("option", "wanted"),
    [
        ("a=010", {"a": "010"}),
        ("a=12:30", {"a": "12:30"}),
        ("a='7'", {"a": "7"}),
        ("a=", {"a": ""}),
        ("a=shop #1", {"a": "shop #1"}),
        ("a=-.inf", {"a": float("-inf")}),
        ("a=1e3", {"a": 1000}),
        ("a=1e300", {"a": 1e300}),
        ("a.3=1.0", {"a": {3: 1.0}}),
        ("a.init_args=null", {"a": {"init_args": None}}),
    ],
)
def test_flags_as_people_type_them(option, wanted):
    assert received(f"--data.env_kwargs.{option}") == repr(wanted)


def test_a_count_may_have_leading_zeros():
    assert internals(RLCLI(args=[*BASE, "--data.seed=010"], run=False).datamodule).settings.seed == 10


def test_config_files_merge_as_flags_do():
    def config(name, **content):
        pathlib.Path(name).write_text(yaml.safe_dump(content))
        return f"--config={name}"

    first = config("a.yaml", data={"env_kwargs": {"a": 1, "b": {"c": 2, "d": "x"}}})
    second = config("b.yaml", data={"init_args": {"env_kwargs": {"b": {"d": {"e": 4}}}}})
    assert received(first, second) == received(first, "--data.env_kwargs.b.d.e=4")
    assert received(first, second) == "{'a': 1, 'b': {'c': 2, 'd': {'e': 4}}}"
    assert received(first, config("c.yaml", data={"env_kwargs": {}})) == "{}"
    assert received(first, "--data.env_kwargs={z: 1}") == "{'z': 1}"

    def optimizer(*optimizers):
        words = [config(f"{i}.yaml", model={"optimizer": o}) for i, o in enumerate(optimizers)]
        return RLCLI(args=[*BASE, *words], run=False).model.arguments["optimizer"]

    adam = {"class": "AdamW", "eps": 0.1}
    assert optimizer(adam, {"weight_decay": 0.5}) == adam | {"weight_decay": 0.5}
    assert optimizer(adam, {"class": "SGD"}) == {"class": "SGD"}


def test_a_printed_config_holds_the_values_as_written(capsys):
    with pytest.raises(SystemExit):
        main(["fit", *BASE, f"--data.env_kwargs={configs.dump({'v': HARD}, line=True)}", "--print_config"])
    assert repr(configs.parse(capsys.readouterr().out)["data"]["init_args"]["env_kwargs"]["v"]) == repr(HARD)


def test_a_tuple_among_a_wrappers_arguments(capsys):
    wrappers = [{"class": "ReshapeObservation", "shape": (2, 2)}]
    fit(DQN(**SMALL), "CartPole-v1", 44, wrappers=wrappers, **REPLAY)[1].save_checkpoint("a.ckpt")
    main(["test", "--ckpt_path=a.ckpt", "--trainer.accelerator=cpu"])
    assert "test/return" in capsys.readouterr().out


def test_a_subclass_may_still_edit_the_config():
    class Editing(RLCLI):
        def before_instantiate_classes(self):
            self.config.data.init_args.env_kwargs["a"] = 2

    data = Editing(args=[*BASE, "--data.env_kwargs.a=1"], run=False).datamodule
    assert internals(data).factory.env_kwargs == {"a": 2}
