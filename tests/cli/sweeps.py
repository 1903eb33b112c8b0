"""A small config for the tests of sweeps, with an env that they can hold up or break."""

import os
import pathlib
import signal
import time

import yaml
from gymnasium.envs.classic_control import CartPoleEnv

from lightning_rl import RLModule


class Pole(CartPoleEnv):
    """While there is a file `slow`, it says with a file that it has had 300 steps, waits for a second
    process to say so too, and then goes on slowly.
    """

    steps_left = -1
    sends_signal = False

    def __init__(self, fault=None, api_key=None):
        super().__init__()
        self.fault, self.steps = fault, 0

    def step(self, action):
        self.steps += 1
        Pole.steps_left -= 1
        if Pole.steps_left == 0 and Pole.sends_signal:
            signal.raise_signal(signal.SIGTERM)
        elif Pole.steps_left == 0:
            raise SystemExit(130)
        if self.steps > 300 and os.path.exists("slow"):
            pathlib.Path(f"reached-{os.getpid()}").touch()
            time.sleep(0.05)
            while len(list(pathlib.Path().glob("reached-*"))) < 2:
                time.sleep(0.1)
        if self.fault == "raise":
            raise ZeroDivisionError("the pole broke")
        if self.fault == "die":
            os._exit(7)
        return super().step(action)


def write_config(model=None, **data):
    sizes = {"total_frames": 640, "frames_per_cycle": 64, "frames_per_epoch": 128, "passes": 2}
    sizes |= {"val_episodes": 2, "test_episodes": 2, "eval_max_steps": 50, "env": "tests.cli.sweeps.Pole"}
    content = {"model": model or "PPO", "data": {k: v for k, v in (sizes | data).items() if v is not None}}
    content["trainer"] = {"accelerator": "cpu", "enable_progress_bar": False}
    pathlib.Path("c.yaml").write_text(yaml.safe_dump(content))


def agent_in(folder, name="last.ckpt"):
    (path,) = pathlib.Path(folder).glob(f"**/checkpoints/{name}")
    return RLModule.load_from_checkpoint(path)
