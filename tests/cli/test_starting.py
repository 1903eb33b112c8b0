"""Presets, a `fit` that names no agent, and a log from the command line."""

import pathlib
import shlex

import pytest

from examples import shop
from lightning_rl import IQL, PPO, RLCLI, SAC, RLError, RLModule
from lightning_rl.cli.main import main
from tests.conftest import ROOT
from tests.helpers import digest

SHORT = "--data.total_frames 64 --data.val_episodes 0 --data.test_episodes 0 --trainer.accelerator cpu"


def run(words):
    return RLCLI(args=["fit", *shlex.split(words)])


def test_a_preset_is_its_file_and_flags_override_it_from_either_side(capsys):
    main(["presets"])
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert listed == sorted(path.stem for path in (ROOT / "examples/configs").glob("*.yaml"))
    options = f"{SHORT} --data.seed 0 --model.gamma 0.5"
    agent = run(f"{options} --preset ppo-cartpole").model
    assert agent.gamma == 0.5
    assert digest(agent) == digest(run(f"--config {ROOT}/examples/configs/ppo-cartpole.yaml {options}").model)
    with pytest.raises(RLError, match="Did you mean ppo-cartpole"):
        run("--preset ppo-cartpol")


@pytest.mark.parametrize(
    ("env", "expected"),
    [("CartPole-v1", PPO), ("Pendulum-v1", SAC), ("Pendulum-v1 --data.num_envs 32", PPO)],
)
def test_the_printed_choice_gives_the_same_run(env, expected, said):
    words = f"--data.env {env} {SHORT} --data.seed 0"
    agent = run(f"{words} --model.lr 0.01").model
    assert (type(agent), agent.hparams["lr"]) == (expected, 0.01)
    (flags,) = {line for line in said.text.splitlines() if line.startswith("  --model ")}
    assert digest(run(f"{words} {flags} --model.lr 0.01").model) == digest(agent)


def test_an_unknown_id_suggests_its_module():
    with pytest.raises(RLError, match="import that or write PACKAGE:highway-v0"):
        run(f"--data.env highway-v0 {SHORT}")


LOG = """
data:
  dataset: sales.csv
  total_frames: 50
  frames_per_epoch: 50
  columns: {observation: [stock, forecast], action: order, reward: profit, episode: store}
"""


@pytest.mark.filterwarnings("ignore:The held-out log")
def test_from_a_log_to_an_estimate_and_a_warm_start(capsys):
    shop.write_log("sales.csv", 40)
    pathlib.Path("log.yaml").write_text(LOG)
    cli = run("--config log.yaml --trainer.accelerator cpu")
    printed, best = capsys.readouterr().out, cli.trainer.checkpoint_callback.best_model_path
    assert isinstance(cli.model, IQL)
    assert f"Estimated test return: {cli.result['test/estimated_return']:.1f}. 95% interval" in printed
    again = RLCLI(args=["test", "--ckpt_path", best]).trainer.callback_metrics
    assert again["test/estimated_return"] == cli.result["test/estimated_return"]
    words = f"--model PPO --model.init_from {best} --model.lr 0 --data.env examples.shop.Shop {SHORT}"
    new, old = run(words).model, RLModule.load_from_checkpoint(best)
    assert digest(new.actor) == digest(old.actor)


def test_what_is_written_counts_as_set_and_what_the_parser_fills_in_does_not():
    words = f"--model PPO --data.env CartPole-v1 {SHORT} --data.seed 0"
    own_rate = "--model.optimizer '{class: Adam, lr: 0.1}'"
    with pytest.raises(RLError, match=r"lr is 0\.0003, but optimizer has an lr of 0\.1"):
        run(f"{words} {own_rate} --model.lr 3e-4 --trainer.logger false")
    agent = run(f"{words} {own_rate} --model.hidden [8]").model
    assert agent.lr.number == 0.1
    assert digest(run("--config lightning_logs/version_0/config.yaml").model) == digest(agent)
    start = "--model.init_from lightning_logs/version_0/checkpoints/last.ckpt"
    warm = run(f"{words} {start}").model
    assert warm.hparams["hidden"] == [8]
    assert digest(run("--config lightning_logs/version_2/config.yaml").model) == digest(warm)
    with pytest.raises(RLError, match=r"init_from: .* cannot start this agent"):
        run(f"{words} {start} --model.hidden [64,64]")
