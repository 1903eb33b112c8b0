"""The core needs no extra, and each extra brings all that its features need."""

from tests.helpers import python

#: Packages of the extras that can be hidden from a process. Lightning finds others by their metadata.
OPTIONAL = "imageio minari mpe2 mujoco onnxruntime onnxscript optuna pandas pettingzoo pyarrow torchrl"


def test_every_public_name_and_the_command_work_without_the_extras():
    words = "fit --preset ppo-cartpole --data.total_frames 256 --data.test_episodes 2 --data.val_episodes 2"
    code = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL.split()}))  # Importing any of them now fails.
from lightning_rl import *
from lightning_rl.cli.main import main
main({words.split()})
try:
    TupleAgents(None)
except RLError as error:
    print(error)
"""
    printed = python("-c", code).stdout
    assert "Test return:" in printed
    assert "TupleAgents needs the pettingzoo extra" in printed
