"""Recording an agent's episodes as a dataset."""

import contextlib
import copy
import numbers
import os
import pathlib
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Env
from tqdm.auto import tqdm

from lightning_rl.core.names import Component
from lightning_rl.core.seeds import derive, isolated
from lightning_rl.datasets.formats import DatasetFormat, Steps
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.errors import ConfigError, RLError, check_int, check_range, local_path, require
from lightning_rl.module import RLModule
from lightning_rl.plugins import plugin
from lightning_rl.specs import Space, pick
from lightning_rl.tools.env_specs import spec_as_json
from lightning_rl.tools.paths import PathLike, output_folder
from lightning_rl.tools.playing import episode, saved_factory, single_env
from lightning_rl.trainer.agent import agent_internals

#: The env, its factory, and each episode with its seed. An episode is played as it is read.
_Play: TypeAlias = tuple[Env[Any, Any], EnvFactory, Iterator[tuple[int, Steps]]]


def collect_dataset(
    ckpt_path: PathLike | Sequence[PathLike],
    dataset: PathLike,
    *,
    episodes: int = 100,
    explore: bool = False,
    max_steps: int = 10_000,
    seed: int = 0,
    env: Component | None = None,
    format: str = "minari",
    fps: float | None = None,
    task: str | None = None,
) -> Any:
    """Record episodes of a checkpoint's agent as a new dataset. Returns Minari's object, or the folder.

    Args:
        ckpt_path: The checkpoint. Several take turns, which gives data of mixed quality.
        dataset: The id of a local Minari dataset, such as `pendulum/mixed-v0`; for LeRobot, a folder.
        episodes: How many episodes to record.
        explore: Act as in training, and not deterministically.
        max_steps: Where each episode is cut off.
        seed: Decides the episodes.
        env: The env, if the checkpoint could not store it.
        format: `minari`, or `lerobot` for version 3 of LeRobot's.
        fps: For LeRobot: the steps in a second. If unset, the env's `render_fps` over any `action_repeat`.
        task: For LeRobot: what the agent does, in words. If unset, the env's name.
    """
    other = plugin(DatasetFormat)
    if format not in (known := ["minari", *filter(None, [other.name])]):
        raise ConfigError(f"format must be {' or '.join(known)}, got {format!r}.")
    paths = [ckpt_path] if isinstance(ckpt_path, (str, os.PathLike)) else ckpt_path
    counts = check_int("episodes", episodes), check_int("max_steps", max_steps)
    playing = _playing(paths, env, *counts, check_int("seed", seed, 0), explore)
    if format == "minari":
        if fps is not None or task is not None:
            raise ConfigError(f"{'task' if fps is None else 'fps'} does not apply to format=minari.")
        return _as_minari(os.fspath(dataset), playing)
    folder = local_path("dataset", dataset).expanduser()
    if folder.is_file() or any(folder.glob("*")):
        raise ConfigError(f"dataset: {dataset} exists already. Name a new folder.")
    if task is not None and not (isinstance(task, str) and task.strip()):
        raise ConfigError(f"task must be a text, got {task!r}.")
    with playing as (made, factory, played):
        if fps is None and not made.metadata.get("render_fps"):
            raise ConfigError("fps is needed, since the env's metadata has no render_fps.")
        fps = made.metadata["render_fps"] / factory.action_repeat if fps is None else fps
        fps = int(rate) if (rate := check_range("fps", fps, 0.001)).is_integer() else rate
        task = task or (made.unwrapped.spec.id if made.unwrapped.spec else type(made.unwrapped).__name__)
        with output_folder(folder) as draft:
            other.write(draft, factory.spec_of(made), (steps for _, steps in played), fps, task)
    return folder


@contextlib.contextmanager
def _playing(
    paths: Sequence[PathLike], env: Component | None, episodes: int, max_steps: int, seed: int, explore: bool
) -> Iterator[_Play]:
    agents, factory = [RLModule.load_from_checkpoint(path) for path in paths], saved_factory(paths[0], env)

    def played() -> Iterator[tuple[int, Steps]]:
        for number in tqdm(range(episodes), "Collecting", unit=" episodes"):
            agent, own_seed = agents[number % len(agents)], derive(seed, "dataset", number)
            yield own_seed, episode(agent, made, own_seed, max_steps, deterministic=not explore)

    with isolated(seed, torch.device("cpu")), single_env(factory, agents[0]) as made:
        for agent in agents:
            agent_internals(agent).check_can_act(factory.spec_of(made))
        if factory.spec_of(made).sequences:
            raise ConfigError(
                "No dataset format holds observations with any number of items, as this env has."
            )
        yield made, factory, played()


def _as_minari(dataset: str, playing: contextlib.AbstractContextManager[_Play]) -> Any:
    minari = require("minari", "minari", "Recording a dataset needs Python 3.11 or later, and")
    try:
        namespace, *_ = minari.dataset.minari_dataset.parse_dataset_id(dataset)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"dataset must be an id such as pendulum/mixed-v0, got {dataset}.") from error
    if (folder := minari.storage.get_dataset_path(dataset)).exists():
        raise ConfigError(f"dataset: {dataset} exists already. Choose another id or version.")
    buffers, metadata = [], {"dataset_id": dataset, "minari_version": minari.__version__}
    with playing as (made, factory, played):
        spec = factory.spec_of(made)
        try:
            metadata["env_spec"] = spec_as_json(made, factory)
        except TypeError as error:
            warnings.warn(f"Minari will not be able to recover this dataset's env: {error}.", stacklevel=3)
        for number, (own_seed, steps) in enumerate(played):
            copies = map(copy.deepcopy, steps)
            actions, observations, rewards, terminations, truncations, infos = zip(*copies, strict=True)
            buffers.append(
                minari.data_collector.EpisodeBuffer(
                    id=number,
                    seed=own_seed,
                    observations=_stacked(spec.observation, observations),
                    actions=_stacked(spec.action, actions[1:]),
                    rewards=[float(reward) for reward in rewards[1:]],
                    terminations=list(terminations[1:]),
                    truncations=list(truncations[1:]),
                    infos=_kept(infos, spec.action_mask),
                )
            )
    try:
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        # Minari overlooks hidden folders, so a part of the episodes never passes for the dataset.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as hidden:
            (draft := pathlib.Path(hidden, "dataset")).mkdir()
            storage = minari.dataset.minari_storage.MinariStorage.new(
                draft / "data", made.observation_space, made.action_space, jpeg_encoding=False
            )
            storage.update_metadata(metadata)
            storage.update_episodes(buffers)
            draft.rename(folder)
    except (OSError, RuntimeError) as error:
        raise RLError(f"Cannot write {folder}: {' '.join(str(error).split())}") from error
    return minari.load_dataset(dataset)


def _kept(infos: Sequence[dict[str, Any]], mask: str | None) -> dict[str, np.ndarray]:
    """Any mask, and the numbers in `info`, such as a cost. As in training, a step without one has 0."""
    kinds = (numbers.Real, np.bool_)
    others = {key for info in infos for key, value in info.items() if not isinstance(value, kinds)}
    keys = dict.fromkeys(key for info in infos for key in info if isinstance(key, str) and key not in others)
    kept = {key: np.array([info.get(key, 0) for info in infos], np.float64) for key in keys if "/" not in key}
    return kept | ({mask: np.stack([info[mask] for info in infos])} if mask and mask in infos[0] else {})


def _stacked(space: Space, values: Sequence[Any]) -> Any:
    paths = {key: path for key, path, _ in space.leaves(())}
    return space.assemble((), lambda key, leaf: np.array([pick(v, paths[key]) for v in values], leaf.dtype))
