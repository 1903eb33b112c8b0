"""Logs as people export them: each gives the clean result, or a message that names the cell."""

import gzip
import io
import pathlib

import numpy as np
import pandas
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st

from lightning_rl import BC, DQN, IQL, PPO, RLDataModule, RLError, RLModule
from lightning_rl.datasets import tables
from tests.helpers import SMALL, digest, fit, read_log, rows
from tests.toys import Counter

CLEAN = """\
store,day,stock,price,order,profit,closed
1,0,5,1.5,2,0.25,0
1,1,4,2.5,0,-1.5,0
1,2,3,1.5,1,3,1
2,0,9,0.5,1,1.75,0
2,1,8,0.5,2,2,0
2,2,7,3.5,0,4,0
"""
COLUMNS = {"observation": ["stock", "price"], "action": "order", "reward": "profit"}
COLUMNS |= {"episode": "store", "terminated": "closed"}
HEADER, *LINES = CLEAN.splitlines()
#: The last row has no next observation, so it only completes the one before it.
EXPECTED = {
    ("observation",): [[5, 1.5], [4, 2.5], [3, 1.5], [9, 0.5], [8, 0.5]],
    ("action",): [2, 0, 1, 1, 2],
    ("next", "observation"): [[4, 2.5], [3, 1.5], [3, 1.5], [8, 0.5], [7, 3.5]],
    ("next", "reward"): [[0.25], [-1.5], [3], [1.75], [2]],
    ("next", "terminated"): [[False], [False], [True], [False], [False]],
    ("next", "truncated"): [[False], [False], [False], [False], [True]],
}


def saved(text, name="log.csv", encoding="utf-8"):
    pathlib.Path(name).write_bytes(text.encode(encoding))
    return name


def read(source, **columns):
    found = read_log(source, COLUMNS | columns, {}, torch.float32).learnable()
    fields = found.take(torch.arange(len(found)))
    return {key: fields[key].tolist() for key in EXPECTED}


def lines(*parts):
    return "\n".join(parts) + "\n"


def flags(no, yes):
    return CLEAN.replace(",0\n", f",{no}\n").replace(",1\n", f",{yes}\n")


SAME = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": lines(*(",".join(f'"{cell}"' for cell in line.split(",")) for line in (HEADER, *LINES))),
    "words": flags("FALSE", "TRUE"),
    "yes": flags("no", "Yes"),
    "text ids": CLEAN.replace("\n1,", "\nNA,").replace("\n2,", "\nZürich,"),
    "alike as numbers": CLEAN.replace("\n1,", "\n01,").replace("\n2,", "\n1,"),
    "interleaved": lines(HEADER, *(LINES[i] for i in (0, 3, 4, 1, 2, 5))),
    "title": "Sales, by store,,,,,\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": lines(HEADER, *LINES[:2], "", ",,,,,,", *LINES[2:], ""),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "index": pandas.read_csv(io.StringIO(CLEAN)).to_csv(),
    "unused empty cells": CLEAN.replace("1,1,4", "1,,4"),
    "only a last observation": CLEAN.replace("3.5,0,4,0", "3.5,,,"),
    "no last newline": CLEAN.rstrip(),
    "capitals": lines(HEADER.upper(), *LINES),
    "letters": flags("N", "y"),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "a missing last action": CLEAN.replace("3.5,0,4,0", "3.5,#N/A,NULL,"),
}


@pytest.mark.parametrize("block", [2, 1000])
@pytest.mark.parametrize("name", SAME)
def test_an_export_gives_the_clean_result(name, block, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", block)
    assert read(saved(SAME[name])) == EXPECTED


def test_a_final_row_gives_a_terminated_rows_next_observation():
    log = lines(HEADER, *LINES[:3], "1,3,0,9.5,,,", *LINES[3:])
    following = [[4, 2.5], [3, 1.5], [0, 9.5], [8, 0.5], [7, 3.5]]
    assert read(saved(log)) == EXPECTED | {("next", "observation"): following}


def test_every_kind_of_source():
    frame = pandas.read_csv(io.StringIO(CLEAN))
    arrays = {name: frame[name].to_numpy() for name in frame}
    frame.to_parquet("log.parquet")
    np.savez("log.npz", **arrays)
    pathlib.Path("log.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    others = [frame.set_index(frame.index[::-1]), frame.convert_dtypes(), frame.to_dict("list")]
    frame.to_excel("log.xlsx")
    others += ["log.xlsx", frame.set_index(["store", "day"]), frame.astype(str)]
    for source in (frame, arrays, "log.parquet", pathlib.Path("log.npz"), "log.csv.gz", *others):
        assert read(source) == EXPECTED
    assert read(arrays | {"seen": frame[["stock", "price"]].to_numpy()}, observation="seen") == EXPECTED


@given(st.permutations(LINES))
def test_with_a_time_the_order_of_rows_does_not_matter(shuffled):
    frame = pandas.read_csv(io.StringIO(lines(HEADER, *shuffled)))
    frame["day"] = [f"2025-03-{day + 9:02}" for day in frame["day"]]
    found = read(frame, time="day")
    assert sorted(zip(*found.values(), strict=True)) == sorted(zip(*EXPECTED.values(), strict=True))


REFUSED = [
    (CLEAN.replace("1,1,4,", "1,1,,"), "row 3, column stock: the cell is empty"),
    ("Title\n" + CLEAN.replace("-1.5", ""), "row 4, column profit: the cell is empty"),
    (CLEAN.replace("-1.5", "#DIV/0!"), "row 3, column profit: '#DIV/0!' is no number"),
    (CLEAN.replace("-1.5", "inf"), "row 3, column profit: the number is infinite"),
    (CLEAN.replace("2,1,8", ",1,8"), "row 6, column store: the cell is empty"),
    (CLEAN.replace("3,1\n", "3,2\n"), "row 4, column closed: terminated must be true or false"),
    (CLEAN.replace("-1.5", '"1,500"'), "row 3, column profit: it has a comma"),
    (CLEAN.replace("-1.5", "-1,5"), "row 3, has more cells than the header"),
    (lines(HEADER, *(line.replace(".5,", ".5%,", 1) for line in LINES)), "row 2, column price: '1.5%'"),
    (CLEAN.replace("profit", "profits"), "no column profit. Did you mean profits"),
    (CLEAN.replace("day,stock", "STOCK,Stock"), "two columns stock. Rename"),
    (CLEAN.replace("\n2,1", "\n2.0,1"), "row 6, column store: '2.0' may be '2'"),
    (CLEAN.replace("\n2,", "\nNULL,"), "row 5, column store: the cell is empty or marks a missing value"),
    (CLEAN.replace("\n2,", "\n1.23457E+15,"), "row 5, column store: .* a spreadsheet has rounded"),
    (flags("open", "shut"), "row 2, column closed: 'open' is neither true nor false"),
    (CLEAN + "Total,6,36,10,6,9.5,1", "row 8, column profit: it is the sum"),
    (CLEAN.replace("day", "stock"), "two columns stock"),
    (HEADER, "has no rows"),
    ("", "is empty"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(RLError, match=message):
        read(saved(text))


def test_other_files():
    with pytest.raises(RLError, match="not UTF-8"):
        read(saved(SAME["text ids"], encoding="cp1252"))
    with pytest.raises(RLError, match="Export it as CSV"):
        read(saved("", "log.ods"))
    with pytest.raises(RLError, match=r"cannot read log\.xlsx"):
        read(saved("", "log.xlsx"))
    with pytest.raises(RLError, match=r"no file nothing\.csv"):
        read("nothing.csv")


def learn(agent, dataset, env=None, **options):
    defaults = {"dataset": dataset, "columns": COLUMNS, "held_out": 0, "test_episodes": 0, "batch_size": 8}
    return fit(agent, env, 100, **defaults | options)


def test_spaces_come_from_the_data_unless_they_are_given():
    data, _ = learn(agent := BC(**SMALL), saved(CLEAN))
    assert (agent.spec.observation.shape, agent.spec.action.choices, len(rows(data))) == ((2,), [3], 5)
    learn(agent := BC(**SMALL), "log.csv", action_space=spaces.Box(0, 10, (1,)))
    assert agent.spec.action.high == (10,)
    learn(agent := BC(**SMALL), "log.csv", columns=COLUMNS | {"action": "price"})
    assert (agent.spec.action.low, agent.spec.action.high) == ((0.5,), (3.5,))
    with pytest.raises(RLError, match="row 2, column order: the value is not in the space"):
        learn(BC(**SMALL), "log.csv", action_space={"class": "Discrete", "n": 2})


def test_text_is_a_category_and_keeps_its_number_in_a_checkpoint():
    log = {"weather": ["sun", "rain"] * 20, "wear": ["hat", "coat"] * 20, "reward": [1] * 40}
    columns = {"observation": "weather", "action": "wear", "episode": None}
    learn(BC(lr=0.03, **SMALL), log, columns=columns)[1].save_checkpoint("a.ckpt")
    agent = RLModule.load_from_checkpoint("a.ckpt")
    assert agent.spec.categories == {"weather": ["rain", "sun"], "wear": ["coat", "hat"]}
    assert [agent.act(0), agent.act(1)] == [agent.act("rain"), agent.act("sun")] == ["coat", "hat"]
    assert (agent(np.array(["sun", "rain"])).tolist(), agent.spec.texts()) == ([1, 0], ["coat", "hat"])
    with pytest.raises(RLError, match="'Sun', which is none of rain, sun"):
        agent.act("Sun")
    with pytest.raises(RLError, match="outside its space"):
        agent.act(2)


def test_each_part_of_an_action_comes_back_as_it_was_written():
    log = {"weather": ["sun", "rain"] * 20, "wear": ["hat", "coat"] * 20, "reward": [1] * 40}
    log |= {"hours": [3, 1] * 20, "walk": ["Yes", "no"] * 20}
    columns = {"observation": {"sky": "weather"}, "action": ["wear", "hours"], "episode": None}
    learn(agent := BC(lr=0.03, **SMALL), log, columns=columns)
    assert agent.act({"sky": "sun"}) == {"wear": "hat", "hours": 3}
    learn(agent := BC(lr=0.03, **SMALL), log, columns=columns | {"action": "walk"})
    assert (agent.act({"sky": "sun"}), agent.spec.texts()) == ("Yes", ["no", "Yes"])


def test_an_agent_with_an_env_acts_in_its_numbers():
    columns = {"categories": {"action": ["left", "right"]}}
    log = {"observation": np.zeros((4, 4)), "action": ["left", "right"] * 2, "reward": [1] * 4}
    learn(agent := BC(**SMALL), log | {"terminated": [1] * 4}, "CartPole-v1", columns=columns)
    assert agent.act(np.zeros(4)) in (0, 1)


def test_a_log_must_fit_its_env_and_resumes_exactly():
    with pytest.raises(RLError, match="stock, price give 2 numbers"):
        learn(DQN(**SMALL), saved(CLEAN), Counter)
    learn(whole := IQL(**SMALL), "log.csv")
    learn(IQL(**SMALL), "log.csv", with_trainer={"max_steps": 1})[1].save_checkpoint("a.ckpt")
    learn(resumed := IQL(**SMALL), "log.csv", ckpt_path="a.ckpt")
    assert digest(resumed) == digest(whole)


def test_what_needs_an_env_or_a_dataset():
    with pytest.raises(RLError, match="env is required"):
        RLDataModule(total_frames=1)
    with pytest.raises(RLError, match=r"workers=2 needs an env.*set dataset_workers"):
        RLDataModule(dataset="log.csv", total_frames=1, workers=2)
    with pytest.raises(RLError, match="columns applies to a dataset"):
        RLDataModule(Counter, total_frames=1, columns=COLUMNS)
    with pytest.raises(RLError, match="dataset does not apply to PPO"):
        learn(PPO(), saved(CLEAN))
    with pytest.raises(RLError, match=r"held_out=0\.3 of the dataset's 2 episodes"):
        learn(BC(), "log.csv", held_out=None)


@pytest.mark.parametrize("other", ["Café", "café.", "cafe\u0301"])
def test_a_category_in_two_spellings(other):
    log = pandas.read_csv(io.StringIO(CLEAN)).assign(kind=["café", "bar", other, "bar", "café", "bar"])
    log.to_csv("log.csv", index=False)
    with pytest.raises(RLError, match=f"row 4, column kind: '{other}' may be 'café'"):
        read("log.csv", observation="kind")
    listed = {"kind": ["bar", "café", other]}
    found = read_log("log.csv", COLUMNS | {"observation": "kind", "categories": listed}, {}, torch.float32)
    assert found.column(("observation",)).tolist() == [1, 0, 2, 0, 1, 0]


def test_a_workbook():
    frame = pandas.read_csv(io.StringIO(CLEAN))
    frame = frame.assign(day=pandas.Timestamp(2025, 1, 31) + pandas.to_timedelta(frame["day"], "D"))

    def workbook(*tables):
        with pandas.ExcelWriter("log.xlsx") as writer:
            pandas.DataFrame({"profit": ["is in euros"]}).to_excel(writer, sheet_name="Notes")
            for number, table in enumerate(tables):
                table.to_excel(writer, sheet_name=f"Q{number}", index=False, startrow=2, startcol=1)
        return "log.xlsx"

    assert read(workbook(frame.iloc[[2, 1, 0, 5, 4, 3]].astype({"closed": bool})), time="day") == EXPECTED
    with pytest.raises(RLError, match="row 5, column profit: the cell is empty"):
        read(workbook(frame.replace(-1.5, None)))
    with pytest.raises(RLError, match="the sheets Q0 and Q1"):
        read(workbook(frame, frame))
