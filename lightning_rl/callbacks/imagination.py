"""Showing what a world model expects, beside what happened."""

import copy
import os
import pathlib
import urllib.parse
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger
from torch import Tensor

from lightning_rl.agents.dreamerv3 import DreamerV3
from lightning_rl.callbacks.attached import data_of
from lightning_rl.callbacks.video import check_can_film
from lightning_rl.checkpoint.io import write_files
from lightning_rl.core.aliases import StateDict
from lightning_rl.core.seeds import isolated
from lightning_rl.envs.factory import EnvFactory
from lightning_rl.errors import ConfigError, check_int
from lightning_rl.networks.encoders import Pixels
from lightning_rl.networks.modes import Mode
from lightning_rl.specs import leaf_name, pick
from lightning_rl.tools.paths import unused
from lightning_rl.tools.playing import episode, single_env
from lightning_rl.tools.recording import as_gif, writer_for
from lightning_rl.trainer.agent import agent_internals
from lightning_rl.trainer.reporting import run_directory


class ImaginationRecorder(Callback):
    """After each validation, films real pictures, and to their right those that `DreamerV3` imagines.

    The model sees an episode's first pictures, and from then on only the actions. The film is
    `videos/imagined-KEY-FRAMES.gif` in the log folder. TensorBoard shows it among the images, and MLflow
    among the artifacts.

    Args:
        context: How many pictures the model sees.
        max_steps: Where the episode is cut off.
    """

    def __init__(self, context: int = 5, max_steps: int = 64) -> None:
        writer_for("video.gif")
        self.context = check_int("context", context)
        self.max_steps = check_int("max_steps", max_steps, context)

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        check_can_film(self, trainer)
        agent = cast(DreamerV3, module)
        if not hasattr(agent, "imagined_pictures") or agent.role_team:
            raise ConfigError("ImaginationRecorder needs DreamerV3, in an env with a single agent.")
        if agent_internals(agent).sharding:
            raise ConfigError("ImaginationRecorder needs whole networks, and this strategy shards them.")
        if not agent.decoder.keys:
            raise ConfigError("ImaginationRecorder needs a uint8 image among the actor's observations.")

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        agent, factory = cast(DreamerV3, module), data_of(trainer).factory
        folder = pathlib.Path(run_directory(trainer), "videos")
        if not (factory and trainer.is_global_zero) or trainer.sanity_checking:
            return
        with isolated(0, agent.device), torch.no_grad(), Mode(agent, training=False):
            films = self._films(agent, factory)
        for name, film in films.items():
            file = f"imagined-{urllib.parse.quote(name, safe='')}-{agent.frames}.gif"
            path = pathlib.Path(unused(folder / file))
            write_files({path: as_gif(film, fps=10)})
            for logger in trainer.loggers:
                _log(logger, f"imagined/{name}", path, film, agent.frames)

    def _films(self, agent: DreamerV3, factory: EnvFactory) -> dict[str, np.ndarray]:
        state: StateDict = {}
        with single_env(factory, agent) as env:
            steps = episode(agent, env, 0, self.max_steps, state=state)
            played: list[Any] = [({"observation": copy.deepcopy(s[1])}, state.get("memory")) for s in steps]
        # Each state is the one after an observation, and holds the action that answered it.
        _, known = agent.policy.read_state(torch.cat([memory for _, memory in played[1:]]))
        seen = min(self.context, len(played) - 1)
        imagined = agent.imagined_pictures(known["actor_state"][:seen], known["previous_action"][seen - 1 :])
        films = {}
        for key in agent.decoder.keys:
            real = torch.as_tensor(np.stack([pick(step, key) for step, _ in played]))
            pair = (Pixels(agent.policy.spec.observations[key])(real), imagined[leaf_name(key)].cpu())
            films[leaf_name(key)] = _side_by_side(pair)
        return films


def _side_by_side(pair: tuple[Tensor, Tensor]) -> np.ndarray:
    """Two `[time, channels, height, width]` as `[time, height, width, 3]` bytes, at least 64 pixels high."""
    if pair[0].shape[1] != 3:  # Not colours, so each channel gets a row of its own.
        pair = (pair[0].flatten(1, 2)[:, None], pair[1].flatten(1, 2)[:, None])
    film = (255 * torch.cat(pair, -1)).round().byte().expand(-1, 3, -1, -1).movedim(1, -1).numpy()
    zoom = -(-64 // film.shape[1])
    return film.repeat(zoom, 1).repeat(zoom, 2)


def _log(logger: Logger, tag: str, path: pathlib.Path, film: np.ndarray, frames: int) -> None:
    if isinstance(logger, MLFlowLogger):
        logger.experiment.log_artifact(logger.run_id, os.fspath(path), "videos")
    elif isinstance(logger, TensorBoardLogger):
        # `add_video` would need moviepy, only to make the same GIF.
        from tensorboard.compat.proto.summary_pb2 import Summary

        image = Summary.Image(
            height=film.shape[1], width=film.shape[2], encoded_image_string=path.read_bytes()
        )
        logger.experiment.file_writer.add_summary(
            Summary(value=[Summary.Value(tag=tag, image=image)]), frames
        )
