"""`fit`, `validate` and `test`, on `LightningCLI`."""

import contextlib
import functools
import inspect
import logging
import os
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast

import jsonargparse
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning_utilities.core.imports import module_available

import lightning_rl
from lightning_rl.callbacks.progress import FramesProgressBar
from lightning_rl.checkpoint import limits
from lightning_rl.cli.options import BASES, merge, refuse_stray
from lightning_rl.cli.parts import Part
from lightning_rl.cli.saving import SaveConfig, run_folder, savers
from lightning_rl.cli.schedule import Pause, flags
from lightning_rl.core import configs, credentials, names
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError, RLError, suggestion
from lightning_rl.module import RLModule
from lightning_rl.trainer.agent import agent_internals
from lightning_rl.trainer.data import data_internals
from lightning_rl.trainer.private_lightning import LeavesCheckpointUnread
from lightning_rl.trainer.refusals import strategy_refusal
from lightning_rl.trainer.signals import Stopped

_COMMANDS = ("fit", "validate", "test")
_ALL_NAMES = [*inspect.signature(Trainer).parameters, *BASES, "trainer", "config", "preset", "ckpt_path"]
_ALL_NAMES += ["save_every_minutes", "schedule", "seed_everything"]
_MISSING = re.compile(r"(\w+)(?:\.__init__)?\(\) missing \d+ required [\w-]+ arguments?: '(\w+)'")
_UNION_CHATTER = re.compile(r"Does not validate|Subtypes:|Errors:|Given value|.*NoneType|Problem with")
_NOISE = ("💡", "GPU available", "TPU available", "Restor", "Loaded model", "`Trainer.fit` stopped")


def _not_from_text(value: object) -> NoReturn:
    raise ValueError("expected a name, or a mapping with the key class")


# Components stay plain data here, so that the parser imports nothing for them. `names` does that.
jsonargparse.typing.register_type(names.PythonObject, deserializer=_not_from_text)
# The parser's own YAML has no tuples, and does not write a text such as "1e3" so that it reads back.
jsonargparse.set_loader("lightning_rl", configs.parse, exceptions=(yaml.YAMLError,))
jsonargparse.set_dumper("lightning_rl", configs.dump)


def _ours(error: BaseException | None) -> RLError | None:
    return error if error is None or isinstance(error, RLError) else _ours(error.__cause__)


@contextlib.contextmanager
def _in_one_line() -> Iterator[None]:
    """Turn the faults in a command's options that others raise into a `ConfigError`."""
    try:
        yield
    except MisconfigurationException as error:
        raise _about_trainer(error) from error
    except (TypeError, ValueError) as error:
        cause = error.__cause__ or error  # The parser wraps what a constructor raises.
        if isinstance(cause, TypeError) and (missing := _MISSING.match(str(cause))):
            *_, (caller, _line) = traceback.walk_tb(cause.__traceback__)
            if caller.f_globals.get("__name__", "").startswith("lightning_rl."):  # So it is a component.
                name, argument = missing.groups()
                raise ConfigError(
                    f"{name} needs the argument {argument}. Write it as {{class: {name}, {argument}: ...}}."
                ) from error
        raise


class _Parser(LightningArgumentParser):
    """Writes configs without credentials, and gives errors of one line."""

    parts: Mapping[str, Part] = {}

    def dump(self, namespace: jsonargparse.Namespace, format: str = "parser_mode", **kwargs: Any) -> str:
        format = "yaml" if kwargs.get("with_comments") else format  # No other format has them.
        text = super().dump(namespace, format, **kwargs)
        if not self.parts:  # The parser of one class, within the command's.
            return text
        config, comments = names.plain(configs.parse(text), tuples=True), list(self.dump_header or ())
        for name, part in self.parts.items():
            if name in config and part.tells_defaults_apart():
                arguments = config[name].get("init_args", config[name])
                written = part.written(arguments)
                unset = {key: arguments.pop(key) for key in list(arguments) if key not in written}
                comments += [f"Unset in {name}, with these defaults:"]
                comments += [f"  {key}: {configs.dump(value, line=True)}" for key, value in unset.items()]
        config = credentials.hide(config)
        if format != "parser_mode" and config == configs.parse(text):
            return text
        return "".join(f"# {line}\n" for line in comments) + configs.dump(config)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if cause := _ours(ex):
            raise cause
        unknown = re.search(r"(?:rguments: --|does not accept \w+ '|Option ')([\w.]+)", message)
        hint = suggestion(unknown[1].rpartition(".")[2], _ALL_NAMES) if unknown else ""
        lines = (line.strip(" -") for line in message.splitlines())
        telling = [line for line in lines if not _UNION_CHATTER.match(line)]
        raise ConfigError(" ".join(telling)[:400].replace("Parser key ", "") + hint)


class RLCLI(LeavesCheckpointUnread, LightningCLI):
    """The `fit`, `validate` and `test` commands, as a `LightningCLI` to call or subclass.

    It adds the default callbacks, reads files and numbers as `lightning-rl` does, and takes a
    checkpoint's arguments beneath the user's.

    Args:
        model_class: The agent's class. If unset, `--model` chooses it.
        datamodule_class: A subclass of `RLDataModule`, if not that class itself.
        args: The words of the command, or a config as a mapping; by default those of the process.
        run: If false, there is no command: the classes are only instantiated.
        kwargs: The other arguments of `LightningCLI`.

    Attributes:
        result: The metrics of the test that follows `fit`.
    """

    def __init__(
        self,
        model_class: type[RLModule] | None = None,
        datamodule_class: type[RLDataModule] | None = None,
        *,
        args: Sequence[str] | Mapping[str, Any] | None = None,
        run: bool = True,
        **kwargs: Any,
    ) -> None:
        for name in dir(lightning_rl):  # The parser finds an agent's name among loaded classes.
            getattr(lightning_rl, name)
        _quieten()
        self.result: Mapping[str, float] = {}
        is_config = isinstance(args, Mapping)
        words = [f"--config={configs.dump(names.describe(args), line=True)}"] if is_config else args
        words = list(sys.argv[1:] if words is None else words)
        self._command = words[:1] if run and words[:1] and words[0] in _COMMANDS else []
        if run and not self._command and not {"-h", "--help"} & {*words[:1]}:
            raise ConfigError(f"The first argument must be one of {', '.join(_COMMANDS)}.")
        # As a subclass, the data module's options would be missing from the help.
        kwargs.setdefault("subclass_mode_data", not (datamodule_class or {"-h", "--help"} & {*words}))
        kwargs.setdefault("subclass_mode_model", model_class is None)
        model = Part("model", model_class or RLModule, not kwargs["subclass_mode_model"])
        data = Part("data", datamodule_class or RLDataModule, not kwargs["subclass_mode_data"])
        trains = self._command in ([], ["fit"])
        quiet = {"enable_model_summary": False, "num_sanity_val_steps": 0}
        kwargs["trainer_defaults"] = quiet | (kwargs.get("trainer_defaults") or {})
        defaults: dict[str, Any] = {"save_config_callback": SaveConfig, "parser_class": _Parser}
        defaults |= {"seed_everything_default": False, "auto_configure_optimizers": False}
        defaults |= {"model_class": model.base, "datamodule_class": data.base}
        words = words[len(self._command) :]
        while True:  # Once more for each change of a schedule.
            self._merged = merge(words, [model, data], trains=trains)
            coming = self._merged.coming
            self._pause = Pause(min(coming)) if coming else None
            with _in_one_line():
                super().__init__(run=run, load_from_checkpoint_support=False, **defaults | kwargs)
            if not (run and self._pause):
                break
            frames = self.model.frames
            due = [flags(values) for frame, values in coming.items() if frame <= frames]
            if not self._pause.path:
                if unmade := " ".join(word for change in due for word in change):
                    rank_zero_warn(f"schedule: {unmade} had no effect, since the run ended in that epoch.")
                break
            for change in due:
                words += change
                rank_zero_info(f"Frame {frames:,}: {' '.join(change) or 'no change'}")
            words += resuming(self._pause.path)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = super().init_parser(**{"allow_abbrev": False, "parser_mode": "lightning_rl"} | kwargs)
        cast(_Parser, parser).parts = self._merged.parts
        self._command_parser = parser  # It is made last.
        return parser

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # Building the parsers of the other commands would only cost time.
        return {
            name: LightningCLI.subcommands()[name] | {"weights_only"} for name in self._command or _COMMANDS
        }

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_default_arguments_to_parser(parser)
        parser.add_argument(
            "--save_every_minutes",
            type=float | None,
            help="Also save last.ckpt this often, beside the end of each epoch.",
        )
        parser.add_argument(
            "--schedule",
            type=dict | None,
            help="Options that change during the run, by frame, as in {50000: {model.lr: 1e-4}}.",
        )
        parser.epilog = (
            "--preset NAME starts from one of the configs that `lightning-rl presets` lists. "
            "Without --model, fit picks an agent. "
            "--import MODULE imports a module of yours that a checkpoint names, and may be "
            "repeated. --model takes an agent's name, such as PPO, SAC, TD3 or DQN, or a class path."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: object) -> None:
        self.config = parser.parse_args([*self._command, *self._merged.argv])

    def instantiate_classes(self) -> None:
        for name, part in self._merged.parts.items():
            self.parser.add_instantiator(functools.partial(self._construct, part), BASES[name])
        try:
            super().instantiate_classes()
        except ValueError as error:  # The parser wraps what a constructor raises.
            if cause := _ours(error):
                raise cause from None
            raise

    def _construct(self, part: Part, cls: type, /, **parsed: Any) -> object:
        size_limit = limits.size_limit(self._merged.ckpt_path) if part.name == "model" else None
        with limits.within(size_limit):
            made = cls(**part.revived(parsed))
        if isinstance(made, RLModule):
            agent_internals(made).size_limit = size_limit
        return made

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.get(str(self.subcommand), self.config_init)
        options, resumed = given.trainer, given.ckpt_path if self.subcommand == "fit" else None
        callbacks = _listed(options.callbacks)
        # Lightning adds these itself.
        others = [given[key] for key in self._command_parser.callback_keys]
        others += _listed(self.trainer_defaults.get("callbacks"))
        root, name, folder = options.default_root_dir or os.getcwd(), "lightning_logs", None
        if resumed and not options.default_root_dir and (run := run_folder(resumed)):
            # The run goes on where it was, with its best score.
            root, name, folder = run, "resumed", os.path.join(run, "checkpoints")
        if options.logger in (None, True):
            logger = TensorBoardLogger if module_available("tensorboard") else CSVLogger
            kwargs["logger"] = logger(root, name)
        if options.enable_checkpointing is not False:
            validates = data_internals(self.datamodule).evaluates("val") and options.limit_val_batches != 0
            callbacks += savers(callbacks + others, folder, given.save_every_minutes, validates=validates)
        if self._pause:
            if not self.subcommand:
                raise ConfigError("schedule needs the fit command, and run=False has none.")
            callbacks.append(self._pause)
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks + others)
        if options.enable_progress_bar is not False and not has_bar:
            callbacks.append(FramesProgressBar())
        if options.strategy == "fsdp2":
            kwargs["strategy"] = ModelParallelStrategy()
        elif any(name in str(options.strategy) for name in ("fsdp", "deepspeed")):
            # Lightning would first ask for a GPU or a package, in vain.
            raise strategy_refusal(options.strategy)
        try:
            return super().instantiate_trainer(**kwargs, callbacks=callbacks)
        except ValueError as error:
            raise _about_trainer(error) from error

    def fit(self, **arguments: Any) -> None:
        """Train. If a signal stops that, say which command goes on."""
        modules = names.allowed_modules(type(self.model), type(self.datamodule))
        imports = [word for module in modules for word in ("--import", module)]
        try:
            self.trainer.fit(**arguments)
        except Stopped as stop:
            trainer, words = self.trainer, ["fit", *imports, "--ckpt_path", stop.path]
            if trainer.world_size > 1:
                words.append(f"--trainer.devices={trainer.num_devices}")
                words.append(f"--trainer.num_nodes={trainer.num_nodes}")
            if isinstance(trainer.strategy, ModelParallelStrategy):
                words.append(_strategy_flag(trainer.strategy))
            if self._merged.coming:
                words += flags(credentials.hide({"schedule": self._merged.coming}))
            program = self.parser.prog
            start = ["python", sys.argv[0]] if program.endswith(".py") else [program]
            rank_zero_info(f"The command is: {shlex.join([*start, *words])}")
            raise

    def after_fit(self) -> None:
        """Test the checkpoint that validation chose, and say where it is."""
        if self._pause and self._pause.path:
            return
        trainer = self.trainer
        path = getattr(trainer.checkpoint_callback, "best_model_path", "")
        path = trainer.strategy.broadcast(path) or None
        lines = []
        if data_internals(self.datamodule).evaluates("test"):
            (self.result,) = trainer.test(self.model, self.datamodule, ckpt_path=path, verbose=False)
            lines = list(_summary(self.result, data_internals(self.datamodule).settings.test_episodes))
            for name, limit in self.model.extensions.limits().items():
                lines.append(f"Test {name}: {self.result[f'test/{name}']:.3g} (limit: {limit:g})")
        if trainer.is_global_zero:
            print(*lines, *([f"Checkpoint: {path}"] if path else []), sep="\n")


def resuming(path: object) -> list[str]:
    """The words that make a command go on from a last.ckpt. Without a root, a run stays in its folder."""
    return [f"--ckpt_path={path}", "--trainer.default_root_dir=null"]


def _summary(result: Mapping[str, float], episodes: int) -> Iterator[str]:
    lows = (key for key in result if key.endswith("return_low"))
    widths = (result[f"{key.removesuffix('_low')}_high"] - result[key] for key in lows)
    is_fine = any(0 < width < 0.2 for width in widths)  # One decimal would hide such an interval.
    shown = {key: f"{value:.{3 if is_fine or abs(value) < 2 else 1}f}" for key, value in result.items()}

    def interval(key: str) -> str:
        has_one = f"{key}_low" in result
        return f"95% interval: {shown[f'{key}_low']} to {shown[f'{key}_high']}" if has_one else ""

    if "test/return" in result:
        yield f"Test return: {shown['test/return']} (mean of {episodes} episodes)"
        if line := interval("test/return"):
            yield line
    for key in (key for key in result if key.endswith("/return") and f"{key[:-6]}length" in result):
        if name := key[len("test/") : -len("/return")]:
            yield f"  {name}: {shown[key]}. {interval(key)}"
    if (key := "test/estimated_return") in result:
        yield f"Estimated test return: {shown[key]}. {interval(key)}"
        yield f"The logged policy's: {shown['test/logged_return']}"
    if "test/loss" in result:
        yield f"Test loss: {shown['test/loss']}"


def _strategy_flag(strategy: ModelParallelStrategy) -> str:
    if (size := strategy.device_mesh["tensor_parallel"].size()) == 1:
        return "--trainer.strategy=fsdp2"
    given = {"class_path": "ModelParallelStrategy", "init_args": {"tensor_parallel_size": size}}
    return f"--trainer.strategy={configs.dump(given, line=True)}"


def _listed(callbacks: list[Callback] | Callback | None) -> list[Callback]:
    return [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())


def _about_trainer(error: Exception) -> ConfigError:
    """Lightning's complaint about the Trainer's options, as one line."""
    return ConfigError(f"trainer: {' '.join(str(error).split())}")


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_NOISE)


def _quieten() -> None:
    """Drop Lightning's messages that a user of this command can do nothing about."""
    for name in ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.rank_zero"):
        logging.getLogger(name).addFilter(_is_news)
    warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)")
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`.*ModelCheckpoint")


def run(command: str, words: list[str]) -> None:
    """Run one of the Trainer's methods."""
    refuse_stray(words)
    RLCLI(args=[command, *words], parser_kwargs={"prog": "lightning-rl"})
