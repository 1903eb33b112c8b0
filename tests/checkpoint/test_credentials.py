"""Passwords and keys reach the env, and no file."""

import pathlib
import re
import zipfile

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_rl import DQN, PPO, RLError, RLModule
from lightning_rl.cli.main import main
from lightning_rl.core import credentials
from tests import toys
from tests.helpers import REPLAY, ROLLOUT, SMALL, fit

KEY, VARIABLE = "k-2718281828", "LIGHTNING_RL_DATA_ENV_KWARGS_API_KEY"
LAST = "lightning_logs/version_0/checkpoints/last.ckpt"


class Service(toys.Counter):
    steps = 0

    def __init__(self, api_key=KEY, length=3):
        assert api_key == KEY
        super().__init__(length)

    def log_in(self, password):
        assert password == KEY

    def step(self, action):
        Service.steps += 1
        return super().step(action)


class Reporting(PPO):
    def __init__(self, slack_token: str = "", **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters("slack_token")


class Remote(CSVLogger):
    def __init__(self, save_dir: str, api_key: str):
        assert api_key == KEY
        super().__init__(save_dir)


def leaks():
    files = [path for path in pathlib.Path().rglob("*") if path.is_file()]
    assert any(map(zipfile.is_zipfile, files))  # Checkpoints are among them, and are not compressed.
    return [path.name for path in files if KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "arguments",
    [
        {"api_key": "x"},
        {"apiKey": "x"},
        {"db": {"PASSWORD": 1234}},
        {"credentials": {"user": "x"}},
        {"headers": {"Authorization": "Token x"}},
        {"headers": [{"X-Api-Key": "x"}]},
        {"token": "correct-horse"},
        {"aws_secret_access_key": "x"},
        {"key": "9f8e7d6c5b"},
        {"url": "postgres://ann:x@localhost/db"},
        {"url": "https://localhost/v1?city=Lyon&apikey=abcdef"},
        {"odbc": "Server=localhost;Pwd=abcdef"},
        {"model": "sk-" + "a" * 20},
    ],
    ids=str,
)
def test_a_credential_is_hidden_and_comes_back_from_its_variable(arguments, monkeypatch):
    hidden = credentials.hide(arguments, "data")
    (variable,) = credentials.variables(hidden)
    assert credentials.hide(hidden, "model") == hidden
    with pytest.raises(RLError, match=f"set the environment variable {variable}"):
        credentials.reveal(hidden, "data")
    value = arguments
    while isinstance(value, (dict, list)):
        (value,) = value.values() if isinstance(value, dict) else value
    monkeypatch.setenv(variable, str(value))
    assert credentials.reveal(hidden, "data") == arguments


def test_ordinary_values_are_left_alone():
    arguments = {"max_tokens": 512, "eos_token": "<|endoftext|>", "tokenizer": "openai-community/gpt2"}
    arguments |= {"secret": "apple", "token": "X", "key": "observation", "actor_keys": ["camera_12"]}
    arguments |= {"url": "http://localhost:8080/a@b", "passes": 3, "password": None, "home": "$HOME"}
    assert credentials.reveal(credentials.hide(arguments), "") == credentials.hide(arguments) == arguments


def test_the_command_stores_none_and_goes_on_by_a_variable_or_a_flag(monkeypatch, capsys):
    words = f"--model PPO --data.env {__name__}.Service --data.total_frames 8 --data.test_episodes 1"
    logger = f"--trainer.logger={{class_path: {__name__}.Remote, init_args: {{save_dir: ., api_key: {KEY}}}}}"
    main(["fit", *words.split(), "--data.env_kwargs.api_key", KEY, logger])
    with pytest.raises(SystemExit):
        main(["test", "--ckpt_path", LAST])
    assert re.search(f"api_key looks like a credential.* variable {VARIABLE}", capsys.readouterr().err)
    main(["test", "--ckpt_path", LAST, "--data.env_kwargs.api_key", KEY])
    monkeypatch.setenv(VARIABLE, KEY)
    monkeypatch.setenv("LIGHTNING_RL_TRAINER_LOGGER_API_KEY", KEY)
    main(["fit", "--config", "lightning_logs/version_0/config.yaml"])
    with pytest.warns(UserWarning, match="could not be restored"):
        main(["fit", "--ckpt_path", LAST, "--data.total_frames", "16"])
    assert RLModule.load_from_checkpoint(LAST).frames == 16
    assert leaks() == []


def test_from_python_none_reaches_a_logger_or_a_checkpoint(monkeypatch):
    agent = Reporting(slack_token=KEY, **SMALL)
    options = {"env_kwargs": {"api_key": KEY}, "val_envs": {"b": {"env_kwargs": {"api_key": KEY}}}}
    logs = {"logger": TensorBoardLogger("logs")}
    fit(agent, Service, 32, None, logs, val_episodes=1, **ROLLOUT | options)[1].save_checkpoint("a.ckpt")
    assert (leaks(), agent.hparams.slack_token) == ([], KEY)
    monkeypatch.setenv("LIGHTNING_RL_MODEL_SLACK_TOKEN", KEY)
    assert RLModule.load_from_checkpoint("a.ckpt").hparams.slack_token == KEY


def test_a_call_of_the_envs_is_stored_without_its_credential(monkeypatch):
    def run(frames, path=None, *callbacks):
        options = {"callbacks": list(callbacks), "enable_checkpointing": False}
        fit(PPO(**SMALL), Service, frames, path, options, **ROLLOUT)[1].save_checkpoint("a.ckpt")

    run(32, None, LambdaCallback(on_train_start=lambda t, _: t.datamodule.call_envs("log_in", password=KEY)))
    assert leaks() == []
    with pytest.raises(RLError, match="LIGHTNING_RL_CALL_LOG_IN_1_PASSWORD"):
        run(64, "a.ckpt")
    monkeypatch.setenv("LIGHTNING_RL_CALL_LOG_IN_1_PASSWORD", KEY)
    run(64, "a.ckpt")
    assert leaks() == []


def test_a_file_can_ask_for_no_other_variable(monkeypatch):
    monkeypatch.setenv("OTHER", KEY)
    assert credentials.reveal({"a": "$OTHER", "b": f"http://localhost/${VARIABLE}"}, "")["a"] == "$OTHER"
    assert credentials.reveal(url := f"http://localhost/${VARIABLE}", "") == url


@pytest.mark.filterwarnings("ignore:.*could not be restored")
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, 60),
        ({"share_env": True}, 0),
        ({"env": "object"}, 0),
        ({"env_kwargs": {"api_key": KEY}}, 0),
        ({"share_env": True, "env_replay_limit": 100_000}, 60),
    ],
    ids=str,
)
def test_a_resume_repeats_no_action_in_an_env_that_may_be_real(options, steps):
    def run(frames, path=None):
        own = dict(options)
        env = Service(length=-1) if own.pop("env", None) else lambda **kwargs: Service(length=-1, **kwargs)
        fit(DQN(**SMALL), env, frames, path, **REPLAY | own)[1].save_checkpoint("a.ckpt")

    run(60)
    Service.steps = 0
    run(64, "a.ckpt")
    assert Service.steps == steps + 4


@pytest.mark.filterwarnings("ignore:.*could not be restored", "ignore:.*same object", "ignore:Checkpoint dir")
def test_nor_in_one_that_validation_has_found_to_exist_once():
    def run(path=None, **options):
        robot, sizes = Service(length=50), REPLAY | {"frames_per_epoch": 48}
        saving = {"callbacks": [ModelCheckpoint(".", "{step}", every_n_train_steps=15)]}
        fit(DQN(**SMALL), lambda: robot, 64, path, saving, **sizes | options)

    run(val_episodes=1)
    Service.steps = 0
    run("step=15.ckpt")
    assert Service.steps == 4


@pytest.mark.filterwarnings("ignore:.*could not be restored")
def test_defaults_that_the_command_wrote_into_format_1_do_not_count_as_set():
    words = f"--model DQN --data.env {__name__}.Service --data.total_frames 120 --data.env_kwargs.length -1"
    words += (
        " --data.share_env true --data.env_replay_limit 100_000 --data.val_episodes 0 --data.test_episodes 0"
    )
    main(["fit", *words.split(), "--model.optimizer={class: Adam, lr: 0.05}"])
    checkpoint = torch.load(LAST, weights_only=True)
    checkpoint["lightning_rl"]["version"] = 1
    checkpoint["lightning_rl"]["agent"]["init_args"]["lr"] = 1e-4
    torch.save(checkpoint, LAST)
    Service.steps = 0
    main(["fit", "--ckpt_path", LAST, "--data.total_frames", "124"])
    assert (Service.steps, RLModule.load_from_checkpoint(LAST).lr.number) == (4, 0.05)
