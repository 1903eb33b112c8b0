"""Videos of an agent."""

import itertools
import os
import pathlib
import sys
import tempfile
from collections.abc import Iterable, Iterator
from types import ModuleType

import gymnasium as gym
import numpy as np
from tqdm.auto import tqdm

from lightning_rl.checkpoint.io import write_files
from lightning_rl.core.names import Component
from lightning_rl.core.seeds import isolated
from lightning_rl.envs.adapted import AdaptedEnv
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.errors import ConfigError, RLError, check_int, require
from lightning_rl.module import RLModule
from lightning_rl.tools.paths import PathLike, output_file
from lightning_rl.tools.playing import episode, saved_factory, single_env


def record(
    ckpt_path: PathLike,
    output: PathLike,
    *,
    episodes: int = 1,
    max_steps: int = 1000,
    seed: int = 0,
    env: Component | None = None,
) -> None:
    """Film a checkpoint's agent, without a display.

    Args:
        ckpt_path: The checkpoint.
        output: A file that ends in .mp4 or .gif.
        episodes: How many episodes to play.
        max_steps: Where each is cut off.
        seed: The first episode's seed.
        env: The env, if the checkpoint could not store it.
    """
    writer_for(output)
    seed = check_int("seed", seed, 0)
    seeds = range(seed, seed + check_int("episodes", episodes))
    agent, factory = RLModule.load_from_checkpoint(ckpt_path), saved_factory(ckpt_path, env)
    film(agent, factory, output, seeds, check_int("max_steps", max_steps), show_progress=True)


def writer_for(output: PathLike) -> ModuleType:
    """The library that writes such a file."""
    output_file(output, ".mp4", ".gif")
    require("imageio_ffmpeg", "video", "Recording")
    return require("imageio.v2", "video", "Recording")


def film(
    agent: RLModule,
    factory: EnvFactory,
    output: PathLike,
    seeds: range,
    max_steps: int,
    *,
    show_progress: bool,
) -> None:
    """Write an episode for each seed to `output`, which is replaced only once all are done."""
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    path = pathlib.Path(output)
    with isolated(seeds[0], agent.device), single_env(factory, agent, render_mode="rgb_array") as env:
        steps = (step for seed in seeds for step in _steps(agent, env, seed, max_steps))
        pictures = (_render(env) for _ in tqdm(steps, "Recording", unit=" frames", disable=not show_progress))
        encode = as_gif if path.suffix.lower() == ".gif" else _as_mp4
        write_files({path: encode(pictures, env.metadata.get("render_fps") or 30)})


def as_gif(pictures: Iterable[np.ndarray], fps: float) -> bytes:
    """`[height, width, 3]` pictures as a GIF that loops."""
    options = {"format": "GIF", "duration": max(1000 / fps, 20), "loop": 0}
    return writer_for("film.gif").mimwrite("<bytes>", [picture.copy() for picture in pictures], **options)


def _as_mp4(pictures: Iterable[np.ndarray], fps: float) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        draft = pathlib.Path(folder, "film.mp4")
        with writer_for(draft).get_writer(draft, fps=fps, macro_block_size=2) as writer:
            for picture in pictures:
                writer.append_data(picture)
        try:  # The writer raises nothing if FFmpeg fails after it was given the last picture.
            require("imageio_ffmpeg", "video", "Recording").count_frames_and_secs(draft)
        except RuntimeError as error:
            raise RLError(f"FFmpeg could not finish {draft}. Is that disk full?") from error
        return draft.read_bytes()


def _steps(agent: RLModule, env: gym.Env, seed: int, max_steps: int) -> Iterator[object]:
    if isinstance(env, AdaptedEnv):
        return itertools.islice(env.moves(agent, seed), max_steps + 1)
    return episode(agent, env, seed, max_steps)


def _render(env: gym.Env) -> np.ndarray:
    try:
        picture: object = env.render()
    except NotImplementedError:
        picture = None
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"env cannot render: {error}") from error
    if picture is None:
        raise ConfigError("env: its render method gives no picture in rgb_array mode.")
    return np.asarray(picture)
