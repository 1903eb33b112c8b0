"""What an agent does at each of the Trainer's hooks, from setting up to saving."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict

from lightning_rl.checkpoint import arguments, changes
from lightning_rl.checkpoint.format import SECTION, VERSION, pack, unpack, upgrade
from lightning_rl.compiler.graph import require_compiler
from lightning_rl.core import credentials
from lightning_rl.core.seeds import derive, isolated
from lightning_rl.datamodule import RLDataModule
from lightning_rl.errors import ConfigError
from lightning_rl.schedules import Scheduled
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer import adjustments, private_lightning, refusals, sessions
from lightning_rl.trainer.cycle import TrainingRun, saved_rows
from lightning_rl.trainer.essentials import KeepsEssentials, essential
from lightning_rl.trainer.gradient_hooks import overrides
from lightning_rl.trainer.optimization import Optimization
from lightning_rl.trainer.reporting import log_settings
from lightning_rl.trainer.signals import Signals
from lightning_rl.trainer.weights import LoadsWeights


class TrainerHooks(KeepsEssentials, LoadsWeights):
    """The base of `RLModule` that answers the Trainer's calls."""

    _run: TrainingRun | None = None
    _optimization: Optimization | None = None
    _epochs: adjustments.Epochs | None = None
    _resumed: dict[str, Any] | None = None
    _saved_run: dict[str, Any] | None = None
    _all_arguments: dict[str, Any]
    _session: sessions.Session | None = None
    #: Whether it had networks before this fit, which may thus be trained already.
    came_built = False
    #: What errors call the origin of the spaces.
    _source = "env"

    @property
    def _data(self) -> RLDataModule:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, RLDataModule):
            raise ConfigError("An agent needs an RLDataModule: trainer.fit(agent, data).")
        return data

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: the arguments, without credentials."""
        return credentials.hide(super().hparams_initial, "model")

    def _build_from(self, data: RLDataModule) -> None:
        with isolated(derive(data.settings.seed, "weights"), torch.device("cpu")):
            self._source = "env" if data.factory else "dataset, with any observation_space and action_space,"
            if self._agent.spec is None:
                self.spec_is_inferred = data.factory is None
            elif self.spec_is_inferred and data.factory and not self._agent.spec.obstacle(data.spec):
                return
            self._agent.build_for(data.spec)
            if self._agent.warm_start:
                self._agent.warm_start.apply(self._agent)
                self._agent.warm_start = None

    @essential
    def configure_callbacks(self) -> list[Any]:
        # The earliest hook: before Lightning's own checks, and before any process group.
        refusals.check_trainer(self.trainer)
        adjustments.equip(self.trainer)
        return []

    def before_setup(self, stage: str) -> None:
        """Get ready for the callbacks' `setup`. The data module calls this once it knows its settings."""
        trainer, data = self.trainer, self._data
        if stage == "predict":
            return
        refusals.check_callbacks(trainer)
        if stage == "fit":
            if self._agent.compiled:
                require_compiler(trainer.strategy.root_device.type)
            self._agent.frames, self._run, self._resumed, self._saved_run = 0, None, None, None
            self.came_built = self._agent.spec is not None
            adjustments.adapt(trainer, data.resources, validate=data.evaluates("val"))
            self._epochs = adjustments.Epochs(trainer, data.settings, data.resources)
            epoch_loop = trainer.fit_loop.epoch_loop
            data.resources.enter_context(
                private_lightning.replacing(trainer.strategy, "setup_optimizers", self._optimize)
            )
            data.resources.enter_context(
                private_lightning.replacing(epoch_loop, "update_lr_schedulers", self._schedule)
            )
            begin = functools.partial(self._begin, trainer.fit_loop.on_run_start)
            data.resources.enter_context(private_lightning.replacing(trainer.fit_loop, "on_run_start", begin))
        log_settings(self, data, data.all_settings())
        # An override of either hook may prepare what `build` reads, so it keeps Lightning's order if it can.
        is_stock = not any(overrides(self, TrainerHooks, hook) for hook in ("setup", "configure_model"))
        if is_stock or adjustments.needs_networks(trainer):
            private_lightning.configure_model(trainer)

    @essential
    def setup(self, stage: str) -> None:
        if stage != "predict":
            _ = self._data

    @essential
    def configure_model(self) -> None:
        stage, agent = self.trainer.state.fn, self._agent
        if stage == "predict" and not (agent.spec is None and self.trainer.datamodule):  # type: ignore[attr-defined]
            return
        if stage == "fit" or agent.spec is None:
            self._build_from(self._data)
        else:
            agent.check_can_act(self._data.spec)
        for teammate in agent.role_agents[1:]:
            teammate.trainer = self.trainer
        if agent.policy.state_size and self._data.holds_out:
            raise ConfigError(
                "held_out: no return can be estimated for an agent with a memory or a state. Set held_out=0."
            )

    def _optimize(self, trainer: Any) -> None:
        assert self._epochs
        for schedule in (*self._agent.own_modules(), *self._agent.optimizer_config.by_part.values()):
            if isinstance(schedule, Scheduled):  # An earlier fit or a checkpoint has moved it on.
                schedule.seek(0, self._data.settings.total_frames)
        private_lightning.set_up_optimizers(trainer, self._data.most_updates(self._epochs.most_steps()))
        refusals.check_averaging(trainer)
        self._optimization = Optimization(self._agent)

    def _schedule(self, interval: str, update_plateau_schedulers: bool) -> None:
        # Of Lightning's moments for schedulers, this one follows validation and the epoch's hooks.
        if interval == "epoch" and update_plateau_schedulers and self._run:
            self._run.after_epoch()

    @essential
    def on_fit_start(self) -> None:
        assert self._epochs and self._optimization
        refusals.check_unused(self.trainer)
        if self._data.factory and self._agent.spec:  # An env takes numbers, whatever a table had before it.
            self._agent.spec = dataclasses.replace(self._agent.spec, text_columns={})
        self._epochs.release_averaging()
        parent = self._resumed[SECTION].get("session") if self._resumed else None
        # Weights alone do not replace the whole run of the same frame.
        reached = self._agent.frames - (self._saved_run is None)
        sessions.lock_checkpoints(self.trainer, self._data.resources, parent, reached)
        given = credentials.hide({"model": self._agent.arguments, "data": self._data.arguments})
        if variables := ", ".join(credentials.variables(given)):
            rank_zero_info(f"Credentials are not stored. To resume or test from a file, set {variables}.")
        self._session = sessions.Session(self.trainer, parent, self._agent.frames)
        if checkpoint := self._resumed:
            self._optimization.align(checkpoint, (self._saved_run or {}).get("optimization"))
            self._epochs.estimate(checkpoint["epoch"] + 1, self._agent.frames)  # Lightning refuses any lower.
            self._resumed = None

    def _begin(self, lightnings_start: Callable[[], None]) -> None:
        # The callbacks' `on_train_start` comes before ours, and may call the envs.
        self._data.start_early = self._start_run
        try:
            lightnings_start()
        finally:
            self._data.start_early = None

    @essential
    def on_train_start(self) -> None:
        self._start_run()

    def _start_run(self) -> None:
        assert self._epochs and self._optimization and self._session
        if self._run:
            return
        pipeline = self._data.open(self._agent, saved_rows(self._saved_run))
        signals = Signals(self.trainer, self._session)
        self._run = TrainingRun(self._agent, self._optimization, pipeline, self._saved_run, signals)
        self._saved_run = None
        self._epochs.estimate(self.trainer.current_epoch, self._agent.frames)
        self.trainer.should_stop |= pipeline.finished

    def training_step(self, *_: Any, **__: Any) -> None:
        """One cycle, or `cycles_per_step` of them. An override must call it."""
        assert self._run
        self._run.step()

    @essential
    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        assert self._run
        self._run.after_step()

    @essential
    def on_train_epoch_end(self) -> None:
        assert self._run and self._epochs
        self._run.report()
        self._epochs.estimate(self.trainer.current_epoch + 1, self._agent.frames)

    @essential
    def on_train_end(self) -> None:
        assert self._run and self._session
        self._run.finish()
        self._session.finish(self._agent.frames)

    def predict_step(self, batch: Any, *_: Any) -> TensorDict:
        """`predict` on a batch of raw observations, in any form that `forward` takes."""
        with torch.autocast(self.device.type, enabled=False):
            return self._agent.predict(batch)

    def validation_step(self, *_: Any) -> None:
        """Play `val_episodes` whole episodes, and log `val/return` and `val/length`."""
        self._evaluate("val", self._data.settings.val_episodes)

    def test_step(self, *_: Any) -> None:
        """Play `test_episodes` whole episodes, and log `test/return` and `test/length`."""
        self._evaluate("test", self._data.settings.test_episodes)

    def _evaluate(self, stage: str, episodes: int) -> None:
        quick = self.trainer.sanity_checking or self.trainer.fast_dev_run  # type: ignore[attr-defined]
        with torch.autocast(self.device.type, enabled=False):
            means = self._data.evaluate(self._agent, stage, 1 if quick else episodes)
        private_lightning.set_logger_step(self.trainer, self._agent.frames)
        for name, value in means.items():
            shown = name in ("return", "estimated_return")
            self.log(f"{stage}/{name}", value, prog_bar=shown, batch_size=1, sync_dist=True)

    @essential
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add our section, and leave nothing that is tied to a device or needs pickle."""
        data = self._data
        section: dict[str, Any] = {
            "version": VERSION,
            "agent": arguments.record(self._agent),
            "data": arguments.record(data),
        }
        section["agent"]["settings"], section["data"]["settings"] = self._all_arguments, data.all_settings()
        for entry, part in (("agent", "model"), ("data", "data")):
            section[entry] |= {
                k: credentials.hide(section[entry][k], part) for k in ("init_args", "settings")
            }
        section["session"] = self._session and self._session.name
        section["precision"] = self.trainer.precision
        section["resolved"] = data.resolved_arguments() | {"seed": data.settings.seed}
        # A weights-only save has no optimizer state, and gets no replay or env state either.
        if self._run and "optimizer_states" in checkpoint:
            shared, own = self._run.state_dict()
            section["run"] = pack(shared) | {"ranks": data.ranks.gather(pack(own))}
            checkpoint |= self._run.scaler_state()
        checkpoint[SECTION] = checkpoint.get(SECTION, {}) | section
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = section["agent"]["init_args"]
        checkpoint.pop(data.CHECKPOINT_HYPER_PARAMS_KEY, None)
        adjustments.save_averages(self, checkpoint)
        # Layers such as batch norm note their version on the state dictionary, so that one stays.
        checkpoint["state_dict"].update(pack(checkpoint["state_dict"], "state_dict"))
        for key in (
            "optimizer_states",
            "lr_schedulers",
            "callbacks",
            "current_model_state",
            "averaging_state",
        ):
            if key in checkpoint:
                checkpoint[key] = pack(checkpoint[key], key)

    @essential
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Keep the run's state for `on_train_start`."""
        section = upgrade(checkpoint)
        budget = (section["data"]["init_args"] | section["data"].get("settings", {})).get("total_frames")
        self._loading = changes.between(section["agent"], self._all_arguments, "model"), budget
        if not private_lightning.has_trainer(self) or self.trainer.state.fn == "predict":
            return
        extra = checkpoint["state_dict"]["_extra_state"]
        if self.trainer.state.fn == "fit" and self._agent.is_warm and not extra.get("is_warm"):
            raise ConfigError(
                "init_from starts a new run, and ckpt_path goes on with another. Give only one."
            )
        spec, is_inferred = EnvSpec.from_dict(extra["spec"]), extra.get("spec_is_inferred", False)
        may_differ = self.trainer.state.fn != "fit" or (is_inferred and self._data.factory)
        differs = self._agent.spec and self._agent.spec.difference(spec)
        if may_differ and differs and self._data.serves(self._agent, spec, is_inferred):
            self._agent.spec = None  # Loading builds the networks anew.
        self._data.divide(extra.get("split", {}), resumes=self.trainer.state.fn == "fit")
        self._data.adopt_seed(section["resolved"]["seed"])
        log_settings(self, self._data, self._data.all_settings())
        if self.trainer.state.fn == "fit":
            self._resumed, self._saved_run = checkpoint, unpack(section.get("run"))
            if self._saved_run:
                saved = section["data"] | {"init_args": section["data"]["init_args"] | section["resolved"]}
                changed = changes.between(saved, self._data.all_settings(), "data")
                if section["precision"] != self.trainer.precision:
                    changed["precision"] = section["precision"], self.trainer.precision
                changes.reconcile(self._saved_run, self._agent, changed)
            checkpoint["callbacks"] = unpack(checkpoint.get("callbacks"))
            # From a weights-only file, training goes on with new optimizers.
            checkpoint.setdefault("optimizer_states", [])
            checkpoint.setdefault("lr_schedulers", [])

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module`'s checks add up when a cycle is a single frame.
        if name in (private_lightning.HOOK_NAME, "frames"):
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("_run", "_optimization", "_epochs", "_resumed"))
