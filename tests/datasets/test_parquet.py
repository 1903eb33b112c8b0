"""A Parquet table in pieces means what its DataFrame means, and fails in the same cell."""

import decimal
import pathlib

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_rl import RLError
from lightning_rl.core.fields import DONE, REWARD, TRUNCATED, VALID
from lightning_rl.core.ranks import Ranks
from lightning_rl.datasets import dataset, dealing, logs, pieces
from lightning_rl.datasets.pieces import Selection
from lightning_rl.envs.faults import EnvWarnings
from tests.helpers import mostly_slow, read_log

OBSERVATION = ("observation",)


@pytest.fixture
def opened(monkeypatch):
    def opened(source, size=200, **columns):
        for module in (dataset, pieces):
            monkeypatch.setattr(module, "PIECE_BYTES", size)
        return dataset.open_dataset(source, columns, {}, torch.float32, (), EnvWarnings())

    return opened


def everything(found):
    return np.ones(len(found.lengths), bool)


def contents(found):
    parts = [piece.take(torch.arange(len(piece))) for piece in found.pieces(everything(found))]
    rows = {key: torch.cat([part[key] for part in parts]).tolist() for key in parts[0]}
    return rows, found.layout, found.learnable.tolist(), found.sums.tolist(), found.checksum


def random_log(rng):
    """A log in one of the many forms that are understood, and its `columns`."""
    lengths = rng.integers(3, 7, 14)
    episode, step = np.repeat(np.arange(14), lengths), np.concatenate([np.arange(n) for n in lengths])
    size, last = len(episode), np.diff(episode, append=14) > 0
    terminated, is_late = last & (rng.random(size) < 0.4), episode >= 11
    # Each of these shows its whole space only near the end.
    actions = [
        rng.integers(3, size=size) + 2 * is_late,
        rng.integers(3, size=size) + 0.5 * (episode == 12),
        rng.integers(3, size=size) + 200 * is_late,
        np.where(is_late, "no", "yes"),
        np.where(is_late, "brake", rng.choice(["left", "right"], size)),
        [*(rng.integers(3, size=(size, 2)) - is_late[:, None])],
    ]
    log = {"action": pandas.Series(actions[rng.integers(len(actions))], dtype=object)}
    log["action"][last & ~terminated & (rng.random(size) < 0.3)] = None
    log |= {"x": [*rng.random((size, 3))], "sky": np.where(is_late, "fog", rng.choice(["sun", "wet"], size))}
    log |= {"price": np.where(is_late, "2,5", "1,250"), "reward": rng.normal(size=size)}
    log |= {"terminated": terminated, "truncated": last & ~terminated}
    columns = {"observation": [{"x": "x"}, {"x": "x", "sky": "sky", "price": "price"}][rng.integers(2)]}
    order = np.arange(size, dtype=float)
    if has_ids := rng.random() < 0.6:
        ids = rng.permutation(14)[episode]
        log["episode"] = ids if rng.random() < 0.5 else [f"run {number}" for number in ids]
        order = np.where(np.isin(episode, (4, 5)), np.flatnonzero(episode == 4)[0] + step / 9, order)
    if rng.random() < 0.5:
        days = pandas.date_range("2025-01-01", periods=size)
        log["when"] = [np.arange(size), days, days.strftime("%d/%m/%Y")][rng.integers(3)]
        columns["time"], order = "when", order + 8 * rng.normal(size=size) * (rng.random(size) < 0.1)
    frame = pandas.DataFrame(log).iloc[order.argsort(kind="stable")].reset_index(drop=True)
    if has_ids and rng.random() < 0.5:
        frame, columns = frame.drop(columns="truncated"), columns | {"terminated": "terminated"}
    return frame, columns


@pytest.mark.parametrize("seed", mostly_slow(range(60), range(5)))
def test_pieces_are_the_rows_and_spaces_of_a_whole_read(seed, opened):
    rng = np.random.default_rng(seed)
    frame, columns = random_log(rng)
    frame.to_parquet("log.parquet", row_group_size=int(rng.integers(5, 90)))
    whole, cut = (opened("log.parquet", size, **columns) for size in (1e9, int(rng.integers(150, 500))))
    assert (whole.count, cut.count > 1) == (1, True)
    assert contents(cut) == contents(whole)
    if not frame["action"].isna().any():  # pandas has no empty list.
        assert contents(opened(frame.infer_objects(), **columns)) == contents(whole)


def plain_log(rows=60):
    log = {"episode": np.arange(rows) // 5, "observation": np.arange(rows) / 2, "action": np.arange(rows) % 2}
    return pandas.DataFrame(log | {"reward": 1.0})


def test_a_terminated_row_and_its_final_row_stay_in_one_piece(opened):
    frame, step = plain_log(), np.arange(60) % 5
    frame.assign(terminated=step == 3, action=frame["action"].where(step < 4)).to_parquet("log.parquet")
    rows, *_ = contents(found := opened("log.parquet"))
    assert found.count > 1
    assert np.ravel(rows["next", "observation"]).tolist() == frame["observation"][step > 0].tolist()


def changed(column, row, value, others=None):
    frame = plain_log()
    cells = [*(frame[column] if others is None else others)]
    cells[row] = value
    return frame.assign(**{column: cells})


FAULTS = {
    "row 47 .*observation: the cell is empty": changed("observation", 47, None),
    "row 47 .*action: the number is infinite": changed("action", 47, np.inf),
    "row 47 .*episode: the cell is empty": changed("episode", 47, None),
    "row 59 .*reward: it is the sum": changed("reward", 59, 59),
    "row 47 .*'Sun' may be 'sun'": changed("observation", 47, "Sun", ["sun"] * 9 + ["fog"] * 51),
    "row 59 .*'A' may be 'a'": changed("episode", 59, "A", np.repeat([*"abcdefghijkl"], 5)),
    "row 50 .*'few' is no number": plain_log().assign(observation=["1"] * 50 + ["few"] * 10),
    "row 47 .*step: it is earlier": changed("step", 47, 0, range(60)),
    "row 47 .*observation_next: it is not": changed("observation_next", 47, 0, np.arange(1, 61) / 2),
    "100% of the rewards": plain_log().assign(reward=np.arange(60) % 5 == 4),
}


@pytest.mark.parametrize("message", FAULTS)
def test_pieces_fail_where_a_whole_read_does(message, opened):
    FAULTS[message].to_parquet("log.parquet")
    said = set()
    for size in (200, 1e9):
        with pytest.raises(RLError, match=message) as caught:
            opened("log.parquet", size, observation="observation")
        said.add(str(caught.value))
    assert len(said) == 1


def test_what_only_a_piece_would_be_refused_for_is_read(opened):
    # The first piece ends on the sum of its rewards, which would be lost. The second has one-row episodes.
    frame = plain_log().assign(reward=[1.0] * 14 + [14.0] + [1.0] * 45)
    frame.loc[15:29, "episode"] = np.arange(100, 115)
    frame.to_parquet("log.parquet")
    assert contents(opened("log.parquet", 15 * 16)) == contents(opened(frame))


def test_a_log_without_a_gap_between_episodes_is_one_piece_if_it_fits(opened, monkeypatch):
    plain_log().assign(episode=np.arange(60) % 3).to_parquet("log.parquet")
    assert opened("log.parquet").count == 1
    monkeypatch.setattr(logs, "free_memory", lambda: 500)
    with pytest.raises(RLError, match=r"a run of 60 rows.*Sort the log by episode"):
        opened("log.parquet")


def test_arrows_kinds_of_column():
    pixels = np.arange(6 * 4, dtype=np.uint8).reshape(6, 2, 2)
    table = {
        "image": pa.array(pixels.tolist(), pa.list_(pa.list_(pa.uint8()))),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(6, 2)),
        "kind": pa.array([*"babbab"]).dictionary_encode(),
        "action": pa.array([[0.5, 1]] * 5 + [None], pa.large_list(pa.float32())),
        "reward": [decimal.Decimal("1.200")] * 6,
        "ragged": [[1, 2]] * 4 + [[1], [1, 2]],
        "fields": [{"a": 1}] * 6,
    }
    pq.write_table(pa.table(table), "log.parquet")

    def read(*seen):
        columns = {"observation": {name: name for name in seen}, "episode": None}
        return read_log("log.parquet", columns, {}, torch.float32)

    rows = read("image", "tensor", "kind")
    assert rows.layout.spec.observations["observation", "image"].is_image
    assert rows.column(("observation", "image")).tolist() == pixels[:5].tolist()
    assert rows.column(("observation", "tensor"))[4].tolist() == [8, 9]
    assert rows.column(("observation", "kind")).tolist() == [1, 0, 1, 1, 0]
    assert (rows.column(("action",)).tolist(), rows.column(REWARD)[0]) == ([[0.5, 1]] * 5, torch.tensor(1.2))
    with pytest.raises(RLError, match=r"row 4 .*ragged: it has a list of 1 values, and the first .* has 2"):
        read("ragged")
    with pytest.raises(RLError, match=r"fields of log\.parquet has fields"):
        read("fields")
    pq.write_table(pa.table(table).slice(0, 0), "log.parquet")
    with pytest.raises(RLError, match="has no rows"):
        read("image", "kind")


def folder(frame, name):
    """Eleven files whose ends are not those of episodes."""
    pathlib.Path("log").mkdir()
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), 11)):
        frame.iloc[rows].to_parquet(f"log/{name.format(number)}.parquet", index=False)
    return "log"


def test_a_folder_is_one_table(opened):
    expected = contents(opened(frame := plain_log()))
    folder(frame, "part.{}")
    for name in ("_SUCCESS", ".part.0.parquet", "_metadata.parquet", "metadata.json"):
        pathlib.Path("log", name).touch()
    assert contents(opened("log")) == contents(opened(pathlib.Path("log/"), 1e9)) == expected
    frame.to_parquet("by episode.parquet", partition_cols=["episode"])
    assert contents(opened("by episode.parquet")) == expected
    frame.iloc[54:].assign(action=[0, 1, None, 1, 0, 1]).to_parquet("log/part.10.parquet", index=False)
    with pytest.raises(RLError, match=r"row 2 \(counting from 0\) of log/part\.10\.parquet, column action"):
        opened("log")
    frame.drop(columns="reward").to_parquet("log/part.10.parquet")
    with pytest.raises(RLError, match=r"only one of .* and log/part\.10\.parquet has the column reward"):
        opened("log")


def test_a_linked_folder_counts_once(opened):
    expected = contents(opened(frame := plain_log()))
    frame.to_parquet("log", partition_cols=["episode"])
    first, second, *_ = sorted(pathlib.Path("log").iterdir())
    first.symlink_to(first.rename("elsewhere").absolute())
    pathlib.Path("log/latest").symlink_to(second.name)
    (first / "back").symlink_to(first.parent.absolute())
    assert contents(opened("log")) == expected


def test_a_file_that_is_damaged_or_missing_is_named(opened):
    found = opened(folder(plain_log(), "train-{:05}-of-00011"))
    file = pathlib.Path("log/train-00007-of-00011.parquet")
    content = file.read_bytes()
    for damaged in (content[:-20], b"", content[:4] + bytes(40) + content[44:]):
        file.write_bytes(damaged)
        with pytest.raises(RLError, match=rf"\Adataset: cannot read {file}: .*\Z"):
            opened("log")
    plain_log(2).to_parquet(file)
    with pytest.raises(RLError, match=f"{file} is damaged, or has changed"):
        contents(found)
    file.unlink()
    with pytest.raises(RLError, match=f"lacks the file {file.name}"):
        opened("log")
    for path in (file, file.with_name("validation-00000-of-00001.parquet")):
        path.write_bytes(content)
    with pytest.raises(RLError, match="parts of different tables"):
        opened("log")
    with pytest.raises(RLError, match=r"no file other\.parquet"):
        opened("other.parquet")


def test_a_large_held_out_set_is_sampled_evenly(opened):
    plain_log(400).to_parquet("log.parquet")
    odd = np.arange(80) % 2 == 1
    for rows, first in zip(opened("log.parquet", 800).in_memory([~odd, odd]), (0, 5), strict=True):
        steps = rows.learnable().take(torch.arange(len(rows.learnable())))
        starts = 2 * rows.column(OBSERVATION)[::5, 0] - first
        assert (starts[0], len(starts.diff().unique()), starts[-1] >= 350) == (0, 1, True)
        assert 600 < rows.nbytes < 1200
        assert (steps["next", "observation"] - steps[OBSERVATION] == 0.5).all()


@pytest.mark.parametrize("seed", mostly_slow(range(30), range(5)))
def test_dealing_gives_each_row_once_and_cuts_no_more_episodes_than_there_are_envs(seed, opened, monkeypatch):
    rng = np.random.default_rng(seed)
    size, num_envs, delay, span = (int(rng.integers(1, high)) for high in (4, 4, 3, 9))
    monkeypatch.setattr(dealing, "_CHUNK_ROWS", span)
    episode = np.repeat(np.arange(12), rng.integers(2, 12, 12))
    plain_log(len(episode)).assign(episode=episode).to_parquet("log.parquet")
    rows = Selection(opened("log.parquet", 300, terminated=None), chosen := np.arange(12) % 4 > 0)
    by_rank = [[*dealing.chunks(rows, 1, Ranks(rank, size), num_envs, delay)] for rank in range(size)]
    assert len({tuple(chunk[DONE].shape for chunk in chunks) for chunks in by_rank}) == 1
    dealt = {
        key: torch.cat([torch.cat([chunk[key] for chunk in chunks], 1) for chunks in by_rank])[..., 0]
        for key in (OBSERVATION, VALID, TRUNCATED)
    }
    number, real, ends = (2 * dealt[OBSERVATION]).long(), dealt[VALID], dealt[TRUNCATED]
    assert sorted(number[real]) == np.flatnonzero(chosen[episode][:-1] & (np.diff(episode) == 0)).tolist()
    assert real.sum(1).max() - real.sum(1).min() <= 1
    assert ends[~real].all() and not real[:, -delay:].any()
    assert (number.diff(dim=1)[~ends[:, :-1]] == 1).all()
    assert 9 <= ends[real].sum() < 9 + size * num_envs
