"""`ImaginationRecorder` films what DreamerV3 expects."""

import pathlib

import numpy as np
import pytest
from gymnasium import spaces
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger

from lightning_rl import (
    ImaginationRecorder,
    RandomShift,
    RLError,
)
from tests import toys
from tests.helpers import (
    REPLAY,
    assert_same,
    fit,
    tiny,
)

FAST = {"lr": {"start": 1e-2, "end": 1e-3}}


@pytest.mark.slow
def test_dreamer_learns_from_pictures_and_films_what_it_expects():
    from imageio.v2 import mimread
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent, _, sizes = tiny("DreamerV3", **FAST)
    options = {"callbacks": [ImaginationRecorder(context=1)], "logger": (logger := TensorBoardLogger("logs"))}
    sizes |= {"batch_size": 32, "learning_starts": 200, "val_episodes": 20}
    _, trainer = fit(agent, lambda: toys.Picture((9, 8, 3)), 1000, None, options, **sizes)
    assert trainer.callback_metrics["val/return"] == 1
    path = pathlib.Path(logger.log_dir, "videos/imagined-image-1000.gif")
    real, imagined = np.split(mimread(path)[-1][..., :3].astype(int), 2, 1)
    assert real.shape == (72, 64, 3)
    assert real.mean() > 100  # This episode's picture is the lit one.
    assert np.abs(real - imagined).mean() < 20
    (event,) = EventAccumulator(logger.log_dir).Reload().Images("imagined/image")
    assert (event.step, event.encoded_image_string) == (1000, path.read_bytes())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # MLflow's and SQLAlchemy's own.
def test_mlflow_gets_the_film(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger("rl", tracking_uri=f"sqlite:///{(tmp_path / 'mlflow.db').as_posix()}")
    agent, _, sizes = tiny("DreamerV3")
    options = {"callbacks": [ImaginationRecorder(context=1)], "logger": logger, "enable_checkpointing": False}
    fit(agent, lambda: toys.Picture((9, 8, 3)), 48, None, options, val_episodes=1, **sizes)
    (film,) = logger.experiment.list_artifacts(logger.run_id, "videos")
    assert film.path == "videos/imagined-image-48.gif"
    assert film.file_size > 100


def test_filming_leaves_training_alone():
    def run(*callbacks):
        agent, _, sizes = tiny("DreamerV3", extensions=[RandomShift()])
        env = lambda: toys.Any(spaces.Box(0, 255, (2, 13, 14), np.uint8), spaces.Box(0, 3, (2, 2)))  # noqa: E731
        options = {"callbacks": list(callbacks), "enable_checkpointing": False}
        fit(agent, env, 56, None, options, val_episodes=1, frames_per_epoch=48, **sizes)
        return agent

    assert_same(run(ImaginationRecorder()), run())
    assert len([*pathlib.Path("videos").glob("imagined-observation-*.gif")]) == 2


@pytest.mark.parametrize(("name", "message"), [("DreamerV3", "uint8 image"), ("DQN", "needs DreamerV3")])
def test_refusals(name, message):
    with pytest.raises(RLError, match=message):
        fit(tiny(name)[0], "CartPole-v1", 64, None, {"callbacks": [ImaginationRecorder()]}, **REPLAY)
