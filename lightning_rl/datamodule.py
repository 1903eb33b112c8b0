"""The LightningDataModule that owns envs, postproc and buffer."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning.pytorch import LightningDataModule, Trainer

from lightning_rl.buffers.base import Buffer
from lightning_rl.core import credentials, names
from lightning_rl.envs.calls import Call
from lightning_rl.errors import RunError
from lightning_rl.specs import EnvSpec
from lightning_rl.trainer.agent import agent_internals
from lightning_rl.trainer.data import DataInternals
from lightning_rl.trainer.essentials import KeepsEssentials, essential
from lightning_rl.trainer.hooks import begin_stage
from lightning_rl.trainer.loader import CycleLoader
from lightning_rl.trainer.reserved import ReservesNames
from lightning_rl.workers.cpus import Roles

_RESERVED = ("frames", "buffer", "spec", "arguments")


class RLDataModule(
    names.RecordsArguments, ReservesNames, KeepsEssentials, LightningDataModule, reserved=_RESERVED
):
    """Collects transitions from an env, and serves them to an agent.

    Whatever is left unset comes from the agent. A subclass may use any attribute name but `frames`, `buffer`,
    `spec`, `arguments` and those of the methods here.

    Args:
        env: A Gymnasium id, or a class or function that returns an `Env` or a `VectorEnv`, or such an
            env itself; likewise a PettingZoo env. Leave it out to learn from `dataset` or `source` alone.
        total_frames: The env transitions to train for, over all envs and ranks.
        env_kwargs: Keyword arguments for the env.
        wrappers: Wrappers to apply, innermost first.
        num_envs: Envs on each rank. A vector env that `env` returns has its own number. With `group_size`, a
            multiple of that, and two groups if unset.
        group_size: On-policy: a cycle is one whole episode of each env, and each group of this many is reset
            with one seed. The groups of a run have consecutive seeds, over ranks and resumes, so an env that
            takes task `seed % tasks` gives every task once before any comes again.
        vectorize: How an id becomes several envs: separate `copies`, its `native` vector env, or
            an `envpool`.
        action_repeat: Env steps for each decision. Their rewards are summed, and a frame is one decision.
        share_env: The env can exist only once, so validate and test in the one that trains.
        action_mask: The observation or `info` key that says which discrete actions are legal.
        choose_from: The observation key of a Sequence or a Graph. The Discrete action is then the index of
            one of its items or nodes, however many there are.
        agent_roles: Several agents: which of them share a policy, as in `{scout: [ann, bob]}`. The role of
            any other is its name without the final number.
        players: Several agents: roles or agents that do not learn, each with its player: `random`, a
            checkpoint, or a function from an observation to an action.
        opponent: Such a player, against which validation and tests play from every side. With self-play,
            `random` if unset.
        self_play: Whether one agent learns against past selves on the other sides; if unset, in turn-based
            envs whose agents do not share their rewards. A mapping may set `pool` (how many are kept, 20),
            `every` (the frames between them, a hundredth of the run) and `latest` (the share of games in
            which all sides learn, 0.5).
        info_keys: Numbers in `info` to store under `next.info`, and to log at episode ends.
        info_metrics: Numbers in `info` to log for each episode, such as `{cost: sum, rewards.speed: mean}`;
            also `max`, `min` and `last`.
        source: Gives the transitions to learn from, and `env` then only evaluates: a `Source`, its name, or
            `{class: name, ...}`.
        frames_per_cycle: Frames that a rank collects between rounds of updates.
        cycles_per_step: Cycles in one Lightning batch. Learning is the same for any number. With cycles
            of a frame or two, 16 saves time where there are batch hooks or several ranks.
        batch_size: Rows in a rank's minibatch. With `group_size`, the most real ones.
        microbatch_size: The most rows that pass the networks at once. An update still has the gradient of
            its whole minibatch, in less memory.
        passes: On-policy: how often each collected frame is learnt from.
        updates_per_frame: Off-policy: updates for each frame that a rank collects.
        learning_starts: Off-policy: frames of random actions before any update, over all ranks. After
            `init_from`, the policy acts in them.
        buffer: Replaces our buffer: a `Buffer`, its name, or `{class: name, ...}`.
        buffer_size: Off-policy: transitions to keep, over all ranks.
        buffer_dir: Keep replay, and the rows of a dataset, in memory-mapped files in this folder.
        buffer_device: Where replay or a rollout lives. `auto` puts replay on the learner's GPU if it takes
            under half of it.
        compact_images: Store each frame of uint8 images once, however they are stacked.
        save_buffer: Whether checkpoints hold replay. Without it, a resumed run refills the buffer.
        priority_alpha: The exponent of prioritised replay; 0, as for most agents, samples uniformly.
        priority_beta: The first exponent of its importance weights, which rises to 1 over the run.
        hindsight: The share of sampled rows whose goal is replaced by one reached later.
        dataset: Recorded data to learn from: a CSV, Excel, Parquet or NPZ file, a LeRobot folder, or a Minari
            dataset's id or folder. From Python also a DataFrame, a dictionary of arrays, or any iterable of
            objects like Minari's episodes.
        dataset_share: The share of each minibatch that comes from `dataset` once there are collected rows
            too, which then never push it out. If unset, all rows are equally likely.
        dataset_workers: Threads that decode a dataset's images ahead of the learner. If unset, one for each
            of the learner's threads.
        columns: Which of a table's columns hold the `observation`, `action` and `reward`, and any
            `episode`, `time`, `terminated`, `truncated`, `next_observation` and `action_mask`; and under
            `categories`, the texts that a column may hold.
        observation_space: Without an env: the space, if it is not to come from the data.
        action_space: Likewise. In a config, write `{class: Discrete, n: 5}`.
        held_out: The share of the dataset's episodes on which the return is estimated or the loss measured,
            half to validate and half to test. If unset, 0.3 without an env, and else 0.
        offline: Learn from `dataset` alone, and use the env only to evaluate. A frame is then a
            unit of budget, worth `updates_per_frame` updates.
        postproc: Functions from TensorDict to TensorDict, which see every `[envs, time]` chunk
            once, before the agent's own steps.
        workers: Processes to step the envs in; 0 steps them in the learner's.
        asynchronous: Let workers also act, while the learner trains. For PPO and off-policy agents.
        max_lag: How many cycles asynchronous workers may be ahead of the learner.
        worker_timeout: Seconds after which a silent worker counts as lost.
        worker_restarts: How many lost workers to replace before giving up.
        roles: CPUs, threads and niceness for the learner and the collectors.
        acting_device: Where the policy acts. `auto` is the CPU for a small one with few CPU envs.
        env_replay_limit: The most actions kept for restoring an env in mid-episode, by taking them
            again. If unset, 100,000; but 0 for an env that may be a real machine or service: one that is
            shared, is an object, or is given credentials.
        frames_per_epoch: Frames between validations and checkpoints; a twentieth of the run if unset.
        frames_per_log: Frames between rows of metrics; a tenth of an epoch if unset.
        val_episodes: Episodes in a validation, over all ranks; 0 for none.
        test_episodes: Episodes in a test, over all ranks; 0 for none.
        best_of: A test also samples this many episodes from each start, and logs the best under `test/best/`.
        val_envs: Envs to validate in, by name. Each may replace `env`, `env_kwargs`, `wrappers`,
            `vectorize`, `players` and `opponent`, and plays `val_episodes`. `val/return` is their mean.
        test_envs: Likewise, to test in.
        eval_max_steps: The step at which a validation or test episode is cut off. If unset, 10,000, or
            the env's own time limit if that is longer.
        seed: Decides initial weights, envs, exploration and sampling. If unset, it is drawn from
            torch's generator, so `seed_everything` decides it.
    """

    def __init__(
        self,
        env: names.Component | None = None,
        *,
        total_frames: int,
        env_kwargs: dict | None = None,
        wrappers: Sequence[names.Component] = (),
        num_envs: int = 1,
        group_size: int | None = None,
        vectorize: Literal["copies", "native", "envpool"] = "copies",
        action_repeat: int = 1,
        share_env: bool = False,
        action_mask: str | None = None,
        choose_from: str | None = None,
        agent_roles: dict | None = None,
        players: dict | None = None,
        opponent: names.Component | None = None,
        self_play: bool | dict | None = None,
        info_keys: Sequence[str] = (),
        info_metrics: dict | None = None,
        source: names.Component | None = None,
        frames_per_cycle: int | None = None,
        cycles_per_step: int = 1,
        batch_size: int | None = None,
        microbatch_size: int | None = None,
        passes: int | None = None,
        updates_per_frame: float | None = None,
        learning_starts: int | None = None,
        buffer: names.Component | None = None,
        buffer_size: int | None = None,
        buffer_dir: str | None = None,
        buffer_device: Literal["auto", "cpu", "learner"] = "auto",
        compact_images: bool = False,
        save_buffer: bool = True,
        priority_alpha: float | None = None,
        priority_beta: float = 0.4,
        hindsight: float = 0.0,
        dataset: str | names.PythonObject | None = None,
        dataset_share: float | None = None,
        dataset_workers: int | None = None,
        columns: dict | None = None,
        observation_space: dict | names.PythonObject | None = None,
        action_space: dict | names.PythonObject | None = None,
        held_out: float | None = None,
        offline: bool | None = None,
        postproc: Sequence[names.Component] = (),
        workers: int = 0,
        asynchronous: bool = False,
        max_lag: int = 2,
        worker_timeout: float = 300.0,
        worker_restarts: int = 0,
        roles: Roles = Roles(),  # noqa: B008
        acting_device: Literal["auto", "cpu", "learner"] = "auto",
        env_replay_limit: int | None = None,
        frames_per_epoch: int | None = None,
        frames_per_log: int | None = None,
        val_episodes: int = 10,
        test_episodes: int = 100,
        best_of: int | None = None,
        val_envs: dict | None = None,
        test_envs: dict | None = None,
        eval_max_steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._rl_internals = DataInternals(self, self.arguments, locals())

    @property
    def trainer(self) -> Trainer | None:
        """The Trainer that this module is attached to."""
        return self._rl_trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Frames end a run. No hook comes before Lightning, with a warning, limits it to 1000 epochs.
        if trainer and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = -1
        self._rl_trainer = trainer

    @property
    def hparams_initial(self) -> Any:
        """What loggers get: the arguments, without credentials."""
        return credentials.hide(super().hparams_initial, "data")

    @property
    def frames(self) -> int:
        """Real env transitions so far, over all envs and ranks."""
        return self._rl_internals.frames

    @property
    def buffer(self) -> Buffer:
        """This rank's buffer, which has a `len` and `sample(rows)`."""
        if (pipeline := self._rl_internals.pipeline) is None:
            raise RunError("There is no buffer in a process that has not run fit.")
        return pipeline.buffer

    @property
    def spec(self) -> EnvSpec:
        """The spaces, once a Trainer or `build_networks` has read them."""
        return self._rl_internals.inputs.spec

    def call_envs(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every env that trains on this rank, and return the results.

        Use it in a callback's hooks, from `on_train_start` on. A resumed run repeats the calls in its new
        envs, so the arguments must be plain data or arrays. The name of an attribute gives its values.

        Args:
            name: The method of the env, or of a wrapper around it.
            args: Its positional arguments.
            kwargs: Its keyword arguments.
        """
        return self._rl_internals.call_envs(Call(name, args, kwargs))

    @essential
    def setup(self, stage: str) -> None:
        """Make one env, read its spaces, resolve the settings, and let the agent prepare for them."""
        assert self.trainer is not None
        begin_stage(agent_internals(self.trainer.lightning_module), self._rl_internals, stage)

    def train_dataloader(self) -> CycleLoader:
        internals = self._rl_internals
        return CycleLoader(internals.settings.steps_per_epoch(internals.ranks.size))

    def val_dataloader(self) -> CycleLoader | list[CycleLoader]:
        return CycleLoader(1) if self._rl_internals.evaluates("val") else []

    def test_dataloader(self) -> CycleLoader | list[CycleLoader]:
        return CycleLoader(1) if self._rl_internals.evaluates("test") else []

    @essential
    def teardown(self, stage: str) -> None:
        self._rl_internals.close()

    @essential
    def on_exception(self, exception: BaseException) -> None:
        self._rl_internals.close()
