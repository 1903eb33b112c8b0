"""`PromptEnv`, its files and its reward functions."""

import concurrent.futures
import pathlib
import re
import signal
import sys
import threading
import time

import pandas as pd
import pytest
import torch

from lightning_rl import ArithmeticEnv, ConfigError, PromptEnv

ROWS = [{"prompt": 'é, "so"\nwhat', "answer": "007"}, {"prompt": "NA", "answer": ""}]


def size(reply, row):
    return len(reply)


def play(env, reply="abc", seed=0):
    env.reset(seed=seed)
    _, reward, terminated, _, info = env.step(reply)
    assert terminated
    return reward, info


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "p.jsonl",
            '\ufeff{"prompt": "é, \\"so\\"\\nwhat", "answer": "007"}\r\n\r\n{"prompt":"NA","answer":""}',
        ),
        ("p.csv", '\ufeff\r\nprompt, answer\r\n"é, ""so""\r\nwhat",007\r\n\r\nNA,\r\n,\r\n'),
        ("P.CSV", 'prompt;answer\n"é, ""so""\nwhat";007\nNA;\n'),
    ],
)
def test_a_file_as_users_save_it_gives_its_rows(name, text):
    pathlib.Path(name).write_bytes(text.encode())
    assert [row.values for row in PromptEnv(name, size).rows] == ROWS


def test_parquet_holds_messages_and_a_changed_file_is_read_again():
    rows = [{"prompt": [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}], "n": 3}]
    for count in (1, 2):
        pd.DataFrame(rows * count).to_parquet("p.parquet")
        assert [row.values for row in PromptEnv("p.parquet", size).rows] == rows * count
    assert PromptEnv(pd.DataFrame(rows), size).reset(seed=0)[0] == rows[0]["prompt"]
    assert list(PromptEnv(pd.read_parquet("p.parquet"), size).reset(seed=0)[0]) == rows[0]["prompt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": }', "p.jsonl, line 3 is no JSON"),
        ("p.jsonl", b'{"Prompt": "a"}', "line 1 has no prompt, only Prompt. Did you mean"),
        ("p.jsonl", b'{"prompt": 3}', "line 1: prompt must be a string, or a list of messages"),
        ("p.jsonl", b'{"prompt": " "}', "line 1: the prompt is empty"),
        ("p.jsonl", b'[{"prompt": "a"}]', "line 1 must be a mapping"),
        ("p.jsonl", b"\n", "has no rows"),
        ("p.csv", b"prompt,answer\na, b,3", "line 2 has 3 cells"),
        ("p.csv", b"prompt\n\xe9", "not UTF-8"),
        ("p.parquet", b"prompt", "cannot read p.parquet"),
        ("p.txt", b"a", "is no .jsonl"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, content, message):
    pathlib.Path(name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        PromptEnv(name, size)


def test_any_successive_seeds_give_each_prompt_once_in_shuffled_order():
    env = PromptEnv(prompts := [f"p{n:02}" for n in range(20)], size)
    seen = [env.reset(seed=seed)[0] for seed in range(1234, 1254)]
    assert sorted(seen) == prompts and sum(map(str.__gt__, seen, seen[1:])) > 3


def test_rewards_are_summed_and_named_and_cannot_change_the_row():
    def greedy(reply, row):
        return row.pop("bonus")

    env = PromptEnv([{"prompt": "p", "bonus": 0.5}], [size, greedy])
    for _ in range(2):
        assert play(env) == (3.5, {"reward/size": 3, "reward/greedy": 0.5, "reward_failures": False})
    assert PromptEnv(["p"], {"own": size}).metrics == ("reward/own", "reward_failures")


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda reply: 0, r"must take \(reply, row\)"),
        ([size, size], "different names"),
        ([], "one or more"),
        ("os.getenv", "its name is not enough"),  # It could come from a checkpoint.
    ],
)
def test_a_bad_reward_function_is_refused_at_once(reward, message):
    with pytest.raises(ConfigError, match=message):
        PromptEnv(["p"], reward)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "gave None"), (lambda: float("nan"), "gave nan")],
)
def test_a_failure_costs_one_reward_and_names_the_prompt(bad, cause):
    def judge(reply, row):
        return 1 if reply == "fine" else bad()

    env = PromptEnv(["the prompt"], {cause: judge, "size": size}, failure_reward=-5)
    with pytest.warns(UserWarning, match=rf"prompts\[0\] \(prompt 'the prompt', reply 'abc'\).*{cause}"):
        assert play(env) == (-2, {f"reward/{cause}": -5, "reward/size": 3, "reward_failures": True})
    assert play(env, "fine")[0] == 5
    assert {play(env)[0] for _ in range(100)} == {-2}  # Without another warning, and without stopping.


def play_in_thread(env):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(torch.no_grad()(play), env).result()


either_thread = pytest.mark.parametrize("play", [torch.no_grad()(play), play_in_thread])


@either_thread
def test_a_function_has_the_grad_mode_of_its_caller(play):
    assert play(PromptEnv(["p"], lambda reply, row: not torch.is_grad_enabled()))[0] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
@pytest.mark.parametrize("endless", [lambda: re.match("(a+)+b", "a" * 99), lambda: eval("9**9**9**2")])
def test_a_function_that_holds_the_interpreter_is_stopped(endless):
    before = signal.getsignal(signal.SIGALRM)
    with pytest.warns(UserWarning, match="more than reward_timeout"):
        assert play(PromptEnv(["p"], lambda reply, row: endless(), reward_timeout=0.05))[0] == 0
    assert signal.getsignal(signal.SIGALRM) == before and signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_late_result_is_a_failure():
    def stubborn(reply, row):
        try:
            time.sleep(1)
        except BaseException:
            return 1

    with pytest.warns(UserWarning, match="more than reward_timeout"):
        assert play(PromptEnv(["p"], stubborn, reward_timeout=0.05))[0] == 0


@either_thread
def test_an_endless_function_is_stopped(play):
    stopped = threading.Event()

    def endless(reply, row):
        try:
            while True:
                pass
        finally:
            stopped.set()

    with pytest.warns(UserWarning, match="prompt 'p'.* more than reward_timeout=0.05"):
        assert play(PromptEnv(["p"], endless, reward_timeout=0.05))[0] == 0
    assert stopped.wait(60)


def test_a_function_that_never_works_is_reported_again_and_again():
    def misspelt(reply, row):
        return row["anwser"]

    with pytest.warns(UserWarning, match="anwser") as caught:
        assert {play(PromptEnv(ROWS, [misspelt, size]))[0] for _ in range(130)} == {3}
    assert [re.findall(r"ALL of its (\d+)", str(each.message)) for each in caught] == [[], ["64"], ["128"]]


def test_the_arithmetic_splits_share_no_pair_of_numbers():
    splits = [ArithmeticEnv(split) for split in ("train", "val", "test")]
    pairs = [{frozenset(row.values["prompt"][8:-1].split(" + ")) for row in env.rows} for env in splits]
    assert [len(env.rows) for env in splits] == [650, 50, 200]
    assert len(set.union(*pairs)) == sum(map(len, pairs)) == 465
    total = eval(splits[0].reset(seed=0)[0][8:-1])
    replies = [f"1 + 2 = {total}.", f"{total} or 1", f"{total}.5", f"1{total}", ""]
    assert [play(splits[0], reply)[0] for reply in replies] == [1, 0, 0, 0, 0]
