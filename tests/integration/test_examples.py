import pathlib

import pytest
import torch

from examples import custom_env, custom_loss, new_algorithm, tensor_env
from lightning_rl import PPO, SAC
from tests.helpers import check_resume


def test_custom_env():
    assert custom_env.main() == -4


def test_custom_loss():
    assert custom_loss.main(penalty=10, frames=250) < custom_loss.main(penalty=0, frames=250) / 2


@pytest.mark.slow
def test_new_algorithm_compiles_and_learns():
    assert len(pathlib.Path(new_algorithm.__file__).read_text().splitlines()) < 100
    assert new_algorithm.main(frames=15_000, compile=True) > 150


def test_tensor_env():
    assert tensor_env.main(frames=400_000) > -4


@pytest.mark.parametrize("cls", [PPO, SAC])
def test_a_tensor_env_gets_tensors_and_resumes_exactly(cls):
    class Strict(tensor_env.Homing):
        def step(self, actions):
            assert isinstance(actions, torch.Tensor)
            return super().step(actions)

    sizes = {"frames_per_cycle": 40} | ({} if cls.on_policy else {"updates_per_frame": 0.05})
    for trainer in check_resume(lambda: cls(hidden=[8]), lambda: Strict(8), 400, stop=5, **sizes):
        sample = trainer.datamodule.buffer.sample(300)
        moved = sample["observation"] + 0.25 * sample["action"].clamp(-1, 1)
        assert torch.allclose(sample["next", "observation"], moved)
