"""What is particular to PQN. The tests of every agent cover it too."""

import torch
from gymnasium import spaces

from lightning_rl import PQN
from lightning_rl.core.fields import to_tensordict
from tests.helpers import built


def test_q_lambda():
    agent = built(PQN(gamma=0.5, q_lambda=0.5, network=torch.nn.Linear), spaces.Box(0, 9), spaces.Discrete(1))
    agent.actor.network.body.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    columns = {("observation",): [0, 4, 1], ("next", "observation"): [4, 8, 9], ("next", "reward"): [1, 2, 3]}
    chunk = {key: torch.tensor(values).float().view(1, 3, 1) for key, values in columns.items()}
    chunk["next", "terminated"] = torch.tensor([0, 0, 1]).bool().view(1, 3, 1)
    chunk["next", "done"] = torch.tensor([0, 1, 1]).bool().view(1, 3, 1)
    # Truncated: 2 + 8 / 2 = 6. Before it: 1 + (4 / 2 + 6 / 2) / 2 = 3.5. Terminal: 3.
    assert agent.annotate(to_tensordict(chunk))["value_target"].flatten().tolist() == [3.5, 6, 3]
