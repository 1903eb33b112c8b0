"""Everything that Lightning ships: docs/lightning.md gives each a status, and this file checks it."""

import csv
import inspect
import pathlib
import re
import typing

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch import callbacks, loggers, profilers, strategies
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer.connectors.accelerator_connector import _PRECISION_INPUT_STR
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_rl import DQN, PPO, SAC, MLPEncoder, RLDataModule, RLError, VideoRecorder, default_callbacks
from lightning_rl.callbacks import progress
from lightning_rl.cli.main import main
from tests import toys
from tests.conftest import ROOT
from tests.helpers import (
    REPLAY,
    ROLLOUT,
    SMALL,
    assert_same,
    data_for,
    fit,
    float16,
    trained,
    trainer,
    weights,
)

SHIPPED = {*callbacks.__all__, *loggers.__all__, *profilers.__all__, *strategies.__all__}
SHIPPED |= {*strategies.StrategyRegistry, *typing.get_args(_PRECISION_INPUT_STR)}
SHIPPED |= {f"Tuner.{name}" for name, _ in inspect.getmembers(Tuner, inspect.isfunction) if name[0] != "_"}
ROWS = re.findall(
    r"^\| (`.*?) \| (Works|Refused|Not run) \|", (ROOT / "docs/lightning.md").read_text("utf-8"), re.M
)
STATUS = {name: status for names, status in ROWS for name in re.findall("`(.*?)`", names)}
CHECKED = set()


def checks(*names, marks=()):
    """Run a test for each of these entries, as its argument `name`."""
    CHECKED.update(names)
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name in names])


def test_every_entry_has_a_status_and_each_that_was_run_a_test():
    assert SHIPPED - STATUS.keys() == set()
    assert {name for name, status in STATUS.items() if status != "Not run"} == CHECKED
    assert {name for name, status in STATUS.items() if status == "Refused"} == {*REFUSED_CALLBACKS, *REFUSED}


def run(*added, agent=None, env="CartPole-v1", frames=128, ckpt_path=None, data=None, **options):
    agent = agent or PPO(**SMALL)
    saves = any(isinstance(callback, callbacks.Checkpoint) for callback in added)
    options = {"callbacks": list(added), "enable_checkpointing": saves} | options
    sizes = (ROLLOUT if agent.on_policy else REPLAY) | {"frames_per_epoch": 32} | (data or {})
    return agent, fit(agent, env, frames, ckpt_path, options, **sizes)[1]


def logged(fitted, column):
    with (pathlib.Path(fitted.log_dir) / "metrics.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file) if row[column]]


# What is refused.

REFUSED_CALLBACKS = {
    "BatchSizeFinder": (),
    "LearningRateFinder": (),
    "GradientAccumulationScheduler": ({1: 2},),
    "ModelPruning": ("l1_unstructured",),
    "SpikeDetection": (),
}
SHARDING = [name for name in SHIPPED if re.match("fsdp|deepspeed", name)]
LOW = ["16-true", "transformer-engine", "transformer-engine-float16"]
SHARDING_CLASSES = ["FSDPStrategy", "DeepSpeedStrategy"]
REFUSED = [*SHARDING, *SHARDING_CLASSES, *LOW, "Tuner.lr_find", "Tuner.scale_batch_size"]


@checks(*REFUSED_CALLBACKS)
def test_refused_callbacks(name):
    with pytest.raises(RLError, match=name):
        run(getattr(callbacks, name)(*REFUSED_CALLBACKS[name]))


@checks("Tuner.lr_find", "Tuner.scale_batch_size")
def test_the_tuner_is_refused_and_the_trainer_stays_usable(name):
    agent, data, fitted = PPO(**SMALL), data_for("CartPole-v1", 64, **ROLLOUT), trainer()
    with pytest.raises(RLError, match=rf"{name}.*sweep"):
        getattr(Tuner(fitted), name.partition(".")[2])(agent, datamodule=data)
    fitted.fit(agent, data)
    assert data.frames == 64


@checks(*sorted(SHARDING))
def test_the_command_refuses_sharding(name, capsys):
    with pytest.raises(SystemExit):
        main(
            f"fit --model PPO --data.env CartPole-v1 --data.total_frames 9 --trainer.strategy {name}".split()
        )
    assert re.search(f"{name} takes over.*--trainer.strategy fsdp2", capsys.readouterr().err)


@checks(*SHARDING_CLASSES)
def test_a_sharding_class_is_refused(name):
    # They need a GPU or a package to be made, so a plain strategy takes on the class.
    fitted = trainer(strategy="ddp")
    fitted.strategy.__class__ = type(name, (getattr(strategies, name),), {"precision_plugin": Precision()})
    agent = PPO()
    agent.trainer = fitted
    with pytest.raises(RLError, match=rf"{name} takes over.*Use ddp.*fsdp2"):
        agent.configure_callbacks()


@checks(*LOW)
def test_low_precisions_are_refused(name):
    plugin = type("Own", (Precision,), {"precision": name})()  # Transformer Engine's needs its package.
    with pytest.raises(RLError, match=f"{name} would round"):
        run(**{"precision": name} if name.endswith("true") else {"plugins": [plugin]})


# Callbacks.


@checks("Callback", "LambdaCallback")
def test_callbacks_see_networks_in_setup_and_every_cycle(name):
    seen = []
    hooks = {
        "setup": lambda *args, stage: seen.append(len(weights(args[-1]))),
        "on_train_batch_end": lambda *args: seen.append(args[-4].frames),
    }
    run(
        callbacks.LambdaCallback(**hooks) if name == "LambdaCallback" else type("Own", (L.Callback,), hooks)()
    )
    assert seen == [2 * 80 + 34 + 17, 32, 64, 96, 128]


class Declining(toys.Counter):
    """Its episodes are longest in the second validation of two episodes."""

    def reset(self, *, seed=None, options=None):
        self.resets = getattr(self, "resets", 0) + (seed is not None)
        self.length = 9 - abs((self.resets + 1) // 2 - 2)
        return super().reset(seed=seed)


@checks("ModelCheckpoint", "Checkpoint")
@pytest.mark.parametrize(("episodes", "best"), [(2, 64), (0, 128)])
def test_the_default_callbacks_keep_the_best_and_the_last(name, episodes, best):
    added = default_callbacks("saved")
    assert isinstance(added[0], getattr(callbacks, name))
    _, fitted = run(*added, env=Declining, data={"val_episodes": episodes}, enable_progress_bar=True)
    paths = (fitted.checkpoint_callback.best_model_path, "saved/last.ckpt")
    assert [PPO.load_from_checkpoint(path).frames for path in paths] == [best, 128]


@checks("EarlyStopping")
def test_early_stopping(name):
    stop = callbacks.EarlyStopping("val/return", mode="max", patience=1)
    assert run(stop, env=Declining, data={"val_episodes": 2})[0].frames == 96


@checks("Timer")
def test_timer(name):
    assert run(callbacks.Timer({"seconds": 1e-4}))[0].frames == 32


@checks("OnExceptionCheckpoint")
@pytest.mark.filterwarnings("ignore:`?.fit.ckpt_path=")
def test_on_exception_checkpoint(name):
    crash = callbacks.LambdaCallback(on_train_batch_start=lambda _, agent, *__: 1 / (agent.frames - 64))
    with pytest.raises(ZeroDivisionError):
        run(crash, callbacks.OnExceptionCheckpoint("."))
    resumed = run(callbacks.OnExceptionCheckpoint("other"), ckpt_path="on_exception.ckpt")[0]
    assert_same(resumed, run()[0])


@checks("LearningRateMonitor")
def test_the_logged_rate_is_the_one_that_is_used(name):
    options = {"logger": loggers.CSVLogger("."), "agent": PPO(lr={"start": 0.04}, **SMALL)}
    _, fitted = run(callbacks.LearningRateMonitor("epoch"), **options)
    assert logged(fitted, "lr-Adam") == pytest.approx([0.04, 0.03, 0.02, 0.01])
    write = callbacks.LambdaCallback(
        on_train_start=lambda t, _: t.optimizers[0].param_groups[0].update(lr=0.02)
    )
    agent, fitted = run(write, callbacks.LearningRateMonitor(), logger=loggers.CSVLogger("."))
    assert set(logged(fitted, "lr-Adam")) == {0.02}
    assert torch.equal(weights(agent), weights(run(agent=PPO(lr=0.02, **SMALL))[0]))


@checks("DeviceStatsMonitor")
def test_device_stats(name):
    _, fitted = run(callbacks.DeviceStatsMonitor(), logger=loggers.CSVLogger("."))
    assert len(logged(fitted, "DeviceStatsMonitor.on_train_batch_end/cpu_vm_percent")) == 4


@checks("ThroughputMonitor")
@pytest.mark.filterwarnings("ignore:When using the `ThroughputMonitor`")
def test_throughput(name):
    _, fitted = run(callbacks.ThroughputMonitor(lambda _: 32), logger=loggers.CSVLogger("."))
    assert logged(fitted, "train/samples") == [32, 64, 96, 128]


@checks("ModelSummary", "RichModelSummary")
def test_summaries_list_the_networks(name, capsys, caplog):
    run(getattr(callbacks, name)(), enable_model_summary=True)
    printed = capsys.readouterr()
    assert re.search(r"critic\W+Network\W+97\b", printed.out + printed.err + caplog.text)


@checks("TQDMProgressBar", "RichProgressBar")
def test_lightnings_bars_show_frames_and_a_true_total(name, capsys):
    _, fitted = run(getattr(callbacks, name)(), enable_progress_bar=True)
    printed = capsys.readouterr().out
    assert re.search(r"frames\W+128", " ".join(printed.split()))
    assert ("Epoch 3/3" if name == "RichProgressBar" else "Epoch 3:") in printed
    assert fitted.max_epochs == -1


@checks("ProgressBar")
@pytest.mark.parametrize(("seconds", "shown"), [(30, [0, 128]), (0, [0, 32, 64, 96, 128, 128])])
def test_without_a_terminal_progress_is_an_occasional_line(name, seconds, shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", seconds)
    bar = progress.FramesProgressBar()
    eager = callbacks.LambdaCallback(on_train_batch_end=lambda *_: bar._bar.refresh())
    run(bar, eager, enable_progress_bar=True)
    printed = capsys.readouterr().err
    assert "\r" not in printed
    assert [int(n) for n in re.findall(r"^ *\d+% (\d+)/128 frames.*\]$", printed, re.M)] == shown


def test_the_total_of_epochs_grows_when_fillers_make_them_short():
    totals = []
    note = callbacks.LambdaCallback(on_train_epoch_start=lambda t, _: totals.append(t.max_epochs))
    agent, fitted = run(note, frames=640, data={"num_envs": 4, "vectorize": "native"})
    assert agent.frames >= 640
    assert totals[0] == 20 < totals[-1] == fitted.current_epoch


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, agent):
        self.freeze(agent.backbone)

    def finetune_function(self, agent, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(agent.backbone, optimizer, lr=0.02)


class WithBackbone(PPO):
    @property
    def backbone(self):
        return self.actor.network.encoder


@checks("BaseFinetuning", "BackboneFinetuning")
def test_finetuning_thaws_at_its_epoch_and_rate_and_resumes(name):
    def finetune(**options):
        agent, seen = WithBackbone(encoders={"observation": MLPEncoder}, optimizer="Adam", **SMALL), []
        thaw = (
            Thaw() if name == "BaseFinetuning" else callbacks.BackboneFinetuning(2, backbone_initial_lr=0.02)
        )
        note = callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(weights(agent.backbone)))
        _, fitted = run(thaw, note, agent=agent, frames=160, data={"batch_size": 32, "passes": 1}, **options)
        fitted.save_checkpoint("a.ckpt")
        return seen, agent

    seen, whole = finetune()
    assert torch.equal(seen[0], seen[1])
    assert (seen[2] - seen[1]).abs().max().item() == pytest.approx(0.02, rel=1e-3)
    finetune(max_steps=3)
    assert_same(finetune(ckpt_path="a.ckpt")[1], whole)


@checks("StochasticWeightAveraging")
def test_swa_uses_its_rate_and_hands_over_the_mean(name):
    seen, rates = [], []

    def note(fitted, agent):
        seen.append(weights(agent))
        rates.append(fitted.optimizers[0].param_groups[0]["lr"])

    swa = callbacks.StochasticWeightAveraging(0.01, 0.5, annealing_epochs=1)
    agent, _ = run(swa, callbacks.LambdaCallback(on_train_epoch_start=note))
    assert rates == pytest.approx([3e-4, rates[1], 0.01, 0.01])
    assert torch.allclose(weights(agent), torch.stack(seen[1:]).mean(0), atol=1e-6)
    with pytest.raises(RLError, match="StochasticWeightAveraging needs one optimizer"):
        run(callbacks.StochasticWeightAveraging(0.01), agent=SAC(**SMALL))


@checks("WeightAveraging", "EMAWeightAveraging")
def test_weight_averaging_is_validated_saved_and_resumed(name):
    def average(**options):
        seen, agent = [], DQN(lr=0.01, normalize_observations=True, **SMALL)
        note = callbacks.LambdaCallback(on_train_batch_end=lambda *_: seen.append(weights(agent)))
        averaging = getattr(callbacks, name)(**{"decay": 0.7} if name.startswith("EMA") else {})
        savers = default_callbacks("saved")[:2]
        data = {"val_episodes": 1, "action_mask": "legal"}
        run(note, averaging, *savers, agent=agent, env=toys.Masked, frames=96, data=data, **options)
        return agent, seen

    agent, seen = average()
    mean = seen[0]
    for count, latest in enumerate(seen[1:], 2):
        mean = mean.lerp(latest, 0.3 if name.startswith("EMA") else 1 / count)
    assert torch.allclose(weights(agent), mean, atol=1e-6)
    assert agent.actor.greedy.start == 10
    last, best = (DQN.load_from_checkpoint(f"saved/{file}.ckpt") for file in ("last", "best"))
    assert_same(last, agent)
    assert last.frames == 96
    assert best.frames > 40 and not any(torch.equal(weights(best), raw) for raw in seen)
    with pytest.warns(UserWarning, match="exists and is not empty"):
        average(max_steps=16)
        assert_same(average(ckpt_path="saved/last.ckpt")[0], agent)


@checks("BasePredictionWriter")
@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_prediction_writer(name):
    written, agent, seen = [], trained(PPO(**SMALL), frames=32), torch.randn(4, 4)

    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, agent, prediction, *_):
            written.extend(prediction["action"].tolist())

    trainer(callbacks=[Writer()]).predict(agent, DataLoader(seen, 2))
    assert written == agent(seen).tolist()


# Loggers and profilers.

SETTINGS = {
    "agent": "PPO",
    "env": "CartPole-v1",
    "seed": 0,
    "gae_lambda": 0.95,
    "hidden": [16],
    "num_envs": 1,
}


@checks("CSVLogger", "TensorBoardLogger")
def test_file_loggers_get_every_setting_and_frames(name):
    _, fitted = run(logger=getattr(loggers, name)("."))
    settings = yaml.safe_load((pathlib.Path(fitted.log_dir) / "hparams.yaml").read_text())
    assert settings.items() >= (SETTINGS | {"frames_per_log": 4}).items()
    for cls in (*PPO.__mro__[:5], RLDataModule):
        if cls.__module__.startswith("lightning_rl") and "__init__" in vars(cls):
            assert {*inspect.signature(cls.__init__).parameters} - {"self", "kwargs"} <= settings.keys()
    if name == "TensorBoardLogger":
        assert [e.step for e in EventAccumulator(fitted.log_dir).Reload().Scalars("ppo/loss")] == [
            32,
            64,
            96,
            128,
        ]
    assert len(logged(fitted, "ppo/loss")) == 4


class Folderless(loggers.Logger):
    name, version, settings, steps = "own", 7, {}, []

    def log_hyperparams(self, params):
        self.settings.update(params)

    def log_metrics(self, metrics, step=None):
        self.steps.append(step)


COMMAND = "fit --model PPO --model.hidden [16] --data.env CartPole-v1 --data.total_frames 64 --data.seed 0"
COMMAND += (
    " --data.frames_per_cycle 32 --data.val_episodes 1 --data.test_episodes 1 --trainer.accelerator cpu"
)


@checks("Logger")
def test_the_command_with_a_logger_that_has_no_folder(name):
    recorder = (
        f"{{class_path: {VideoRecorder.__module__}.VideoRecorder, init_args: {{format: gif, max_steps: 1}}}}"
    )
    options = [f"--trainer.logger={__name__}.Folderless", "--trainer.default_root_dir=root"]
    main([*COMMAND.split(), *options, f"--trainer.callbacks=[{recorder}]"])
    assert Folderless.settings.items() >= SETTINGS.items()
    assert set(Folderless.steps) == {32, 64}
    files = {path.name for path in pathlib.Path("root/own/version_7").rglob("*.*")}
    assert files == {"config.yaml", "best.ckpt", "last.ckpt", "32.gif", "64.gif"}


@checks("MLFlowLogger")
@pytest.mark.filterwarnings("ignore")  # MLflow's and SQLAlchemy's own.
@pytest.mark.slow
def test_mlflow_with_a_sqlite_store(name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri = f"sqlite:///{(tmp_path / 'mlflow.db').as_posix()}"
    logger = f"{{class_path: MLFlowLogger, init_args: {{tracking_uri: '{uri}', experiment_name: rl}}}}"
    main([*COMMAND.split(), f"--trainer.logger={logger}", "--trainer.default_root_dir=root"])
    client = mlflow.MlflowClient(uri)
    (recorded,) = client.search_runs([client.get_experiment_by_name("rl").experiment_id])
    assert recorded.data.params.items() >= {key: str(value) for key, value in SETTINGS.items()}.items()
    assert [point.step for point in client.get_metric_history(recorded.info.run_id, "val/return")] == [32, 64]
    assert {"config.yaml", "best.ckpt"} < {path.name for path in pathlib.Path("root").rglob("*.*")}
    # A test on other data must not offer the run a second value of a setting.
    agent, fitted = run(logger=loggers.MLFlowLogger("rl", tracking_uri=uri), frames=32)
    fitted.test(agent, data_for("CartPole-v1", 9, test_episodes=1), verbose=False)
    assert "test/return" in client.get_run(fitted.logger.run_id).data.metrics


@checks("SimpleProfiler", "AdvancedProfiler", "PyTorchProfiler", "Profiler", "PassThroughProfiler")
@pytest.mark.filterwarnings("ignore:.*[pP]rofiler")
def test_profilers_have_entries_for_collecting_and_updating(name):
    started = []
    if name in ("Profiler", "PassThroughProfiler"):
        members = {"start": lambda _, action: started.append(action), "stop": lambda *_: None}
        profiler = type("Own", (getattr(profilers, name),), members)()
    else:
        options = {"schedule": None, "row_limit": -1, "export_to_chrome": False} if "Torch" in name else {}
        profiler = getattr(profilers, name)(".", "profile", **options)
    run(profiler=profiler, frames=32)
    text = " ".join(started) or pathlib.Path("fit-profile.txt").read_text()
    assert "[RLModule]collect" in text
    assert "[RLModule]update" in text


# Precisions and strategies.


@checks("32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true")
def test_products_run_in_the_precision(name):
    dtypes, agent = set(), PPO(**SMALL).build_networks(data_for("CartPole-v1", 1))
    agent.critic.body[0].requires_grad_(name != "bf16-true")
    agent.critic.body[0].register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    run(agent=agent, frames=32, **float16(8.0) if name == "16-mixed" else {"precision": name})
    assert dtypes == {getattr(torch, {"b": "bfloat16"}.get(name[0], f"float{name[:2]}"))}


@checks("single_device", "SingleDeviceStrategy")
def test_one_device(name):
    strategy = strategies.SingleDeviceStrategy() if name[0] == "S" else name
    assert_same(run(strategy=strategy)[0], run()[0])


CHECKED.add("ModelParallelStrategy")  # By tests/integration/distributed/test_sharded.py.
DDP = [*sorted(name for name in SHIPPED if name.startswith("ddp")), "DDPStrategy"]
FROM_A_PARENT = [name for name in DDP if re.match("ddp_(fork|notebook|spawn)", name)]


@checks(*DDP, marks=pytest.mark.slow)
def test_every_kind_of_ddp_joins_two_ranks(name, shared_folder):
    from tests.integration.distributed.test_ranks import JOB, check_parent, finish, start

    # One launch serves all that start their ranks from a parent, and one all that run the script again.
    alike = [other for other in DDP if (other in FROM_A_PARENT) == (name in FROM_A_PARENT)]

    def launch(folder):
        finish(start(*JOB, "strategies", cwd=folder, STRATEGIES=" ".join(alike)), timeout=1200)

    check_parent(name, 2, shared_folder(alike[0], launch))
