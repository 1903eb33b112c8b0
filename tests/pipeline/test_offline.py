import sys

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rl import BC, DQN, SAC, TD3BC, RLError, collect_dataset
from lightning_rl.cli.main import main
from tests import toys
from tests.helpers import REPLAY, SMALL, assert_same, fit, rows
from tests.internals import engine_of
from tests.toys import episodes


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_dataset_passes_the_postproc_once_and_then_the_env_adds_to_it(n_step):
    def add_one(chunk):
        chunk["next", "reward"] += 1
        return chunk

    options = {"dataset": list(episodes(toys.Counter(), 7)), "postproc": [add_one], "num_envs": 2}
    data, _ = fit(DQN(n_step=n_step, gamma=0, **SMALL), toys.Counter, 4, offline=True, **options)
    assert rows(data)["next", "reward"].flatten().tolist() == [2] * 21
    assert rows(data)["next", "observation"][9] == 1
    assert rows(data)["next", "truncated"].sum() == 1
    agent = DQN(n_step=n_step, **SMALL)
    data, _ = fit(agent, toys.Counter, 12, learning_starts=20, **options)
    assert (len(data.buffer), engine_of(agent).updates) == (21 + 12 - 2 * (n_step - 1), 3)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_offline_resumes_exactly_and_is_fine_tuned_online():
    env, saver = (toys.Match(True), ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1))
    options = {"dataset": list(episodes(env, 40)), "batch_size": 8}
    fit(whole := TD3BC(**SMALL), lambda: env, 100, None, {"callbacks": [saver]}, **options)
    fit(resumed := TD3BC(**SMALL), lambda: env, 100, "saved/step=1.ckpt", {"callbacks": [saver]}, **options)
    assert_same(resumed, whole)
    online = TD3BC(**SMALL)
    data, _ = fit(online, lambda: env, 130, "saved/step=2.ckpt", {"callbacks": [saver]}, offline=False)
    assert (len(data.buffer), engine_of(online).updates) == (70, 130)


def test_bad_datasets():
    with pytest.raises(RLError, match="dataset is needed"):
        fit(BC(), "CartPole-v1", 10)
    with pytest.raises(RLError, match="neither the folder nor the id"):
        fit(BC(), "CartPole-v1", 10, dataset="missing-v0")
    poisoned = list(episodes(toys.Counter(), 2))
    poisoned[1].rewards[0] = np.nan
    with pytest.raises(RLError, match=r"The dataset gave a NaN or infinite reward, in episode 1 at step 0"):
        fit(BC(), toys.Counter, 10, dataset=poisoned)


needs_minari = pytest.mark.skipif(sys.version_info < (3, 11), reason="Minari needs Python 3.11")


@needs_minari
def test_minari_round_trip(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    fit(SAC(**SMALL), "Pendulum-v1", 60, **REPLAY)[1].save_checkpoint("a.ckpt")
    main(["collect", "--ckpt_path", "a.ckpt", "--dataset", "swing/some-v0", "--episodes", "2", "--explore"])
    with pytest.raises(RLError, match="exists already"):
        collect_dataset("a.ckpt", "swing/some-v0")
    for name in ("swing/some-v0", str(tmp_path / "swing/some-v0")):
        stored = rows(fit(BC(**SMALL), "Pendulum-v1", 10, dataset=name)[0])
        assert stored["next", "truncated"].flatten().nonzero().flatten().tolist() == [199, 399]
        assert torch.equal(stored["observation"][1:200], stored["next", "observation"][:199])
    with pytest.raises(
        RLError, match=r"dataset does not fit the env: its observation is Box.*\(3,\).* against"
    ):
        fit(BC(), "CartPole-v1", 10, dataset="swing/some-v0")


@needs_minari
def test_minari_keeps_nested_observations_pixels_and_masks(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    for env, options in (
        (toys.Picture, {"env_kwargs": {"shape": (40, 40, 3)}}),
        (toys.Masked, {"action_mask": "legal"}),
    ):
        fit(DQN(**SMALL), env, 44, **REPLAY, **options)[1].save_checkpoint("a.ckpt")
        collect_dataset("a.ckpt", name := f"{env.__name__}-v0", episodes=8)
        stored = rows(fit(BC(**SMALL), env, 1, dataset=name, batch_size=4, **options)[0])
        if env is toys.Picture:
            assert stored["observation", "image"].unique().tolist() == [0, 255]
        else:
            assert stored["action_mask"].gather(1, stored["action"][:, None] - 10).all()
