"""Running out of memory names the arguments that would help, and only those."""

import pytest
import torch
from torch import nn

from lightning_rl import DQN, MLP, RLError
from tests.helpers import trained


class Greedy(MLP):
    def forward(self, x):
        if torch.is_grad_enabled():
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(x)


def test_in_an_update():
    with pytest.raises(torch.OutOfMemoryError, match=r"^Out of memory on cpu\.") as caught:
        trained(DQN(network=Greedy))
    for words in ("microbatch_size below 16", "activation_checkpointing", "bf16-mixed", "fsdp2"):
        assert words in str(caught.value)
    with pytest.raises(RLError, match="microbatch_size below 4") as caught:
        trained(DQN(network=Greedy), microbatch_size=4, num_envs=2)
    assert "num_envs from 2" in str(caught.value)


def test_while_the_networks_are_built():
    with pytest.raises(RLError, match=r"For weights and optimizer state: shard .*bf16-true") as caught:
        trained(DQN(network=lambda inputs, _: nn.Linear(inputs, 1 << 56)))
    assert "microbatch_size" not in str(caught.value)
