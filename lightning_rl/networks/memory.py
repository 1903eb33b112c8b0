"""The encoder that all of an agent's networks share, and the recurrent cell after it."""

from typing import Protocol

import torch
from torch import Tensor, nn

from lightning_rl.core.fields import Step
from lightning_rl.networks.encoders import Encoder


class Memory(Protocol):
    """A recurrent cell whose output is `[rows, size]`, and whose state is `[rows, state_size]`."""

    size: int
    state_size: int

    def __call__(self, x: Tensor, state: Tensor | None, /) -> tuple[Tensor, Tensor]: ...


class GRU(nn.Module):
    """A gated recurrent unit.

    A memory is built as `Memory(in_features)`. It maps `(input, state)` to `(output, state)`, and
    its state is one `[rows, state_size]` tensor, zero at the start of an episode.

    Args:
        in_features: The size of the input.
        features: The size of the output and of the state.
    """

    def __init__(self, in_features: int, features: int = 64) -> None:
        super().__init__()
        self.inputs, self.hidden = nn.Linear(in_features, 3 * features), nn.Linear(features, 3 * features)
        self.size = self.state_size = features

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x_reset, x_keep, x_new = self.inputs(x).to(state.dtype).chunk(3, -1)
        h_reset, h_keep, h_new = self.hidden(state).to(state.dtype).chunk(3, -1)
        new = torch.addcmul(x_new, (x_reset + h_reset).sigmoid(), h_new).tanh()
        state = torch.lerp(new, state, (x_keep + h_keep).sigmoid())
        return state, state


class LSTM(nn.Module):
    """A long short-term memory, whose state is its output and its cell side by side.

    Args:
        in_features: The size of the input.
        features: The size of the output.
    """

    def __init__(self, in_features: int, features: int = 64) -> None:
        super().__init__()
        self.gates = nn.Linear(in_features + features, 4 * features)
        self.size, self.state_size = features, 2 * features

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output, cell = state.chunk(2, -1)
        write, keep, new, show = self.gates(torch.cat([x, output], -1)).to(cell.dtype).chunk(4, -1)
        # The offset makes the cell remember by default.
        cell = (keep + 1).sigmoid() * cell + write.sigmoid() * new.tanh()
        output = show.sigmoid() * cell.tanh()
        return output, torch.cat([output, cell], -1)


class Trunk(nn.Module):
    """Turns the observation into the `features` that actor and critic both read.

    With a memory, the features are the encoded observation and the memory's output side by side.
    """

    def __init__(self, encoder: Encoder, memory: Memory | None) -> None:
        super().__init__()
        self.encoder, self.memory = encoder, memory
        self.size = encoder.size + (memory.size if memory else 0)
        self.state_size = memory.state_size if memory else 0

    def forward(self, step: Step, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One step for each row: the features `[rows, size]`, and the state after it."""
        x = self.encoder(step)
        if self.memory is None:
            return x, None
        output, state = self.memory(x, state)
        return torch.cat([x, output], -1), state

    def unroll(self, step: Step, stored: Tensor, restart: Tensor, skip: int) -> tuple[Tensor, Tensor]:
        """Run along sequences: the features `[rows, size]` and the states after each row.

        Args:
            step: `sequences * time` rows.
            stored: `[sequences, time, state_size]`, the state that the collector had before each row.
            restart: `[sequences, time, 1]`, true where the stored state replaces the running one.
            skip: How many leading rows only warm the state up, and pass no gradient.
        """
        assert self.memory is not None
        x = self.encoder(step)
        state, outputs, states = stored[:, 0], [], []
        for t, row in enumerate(x.unflatten(0, stored.shape[:2]).unbind(1)):
            state = torch.where(restart[:, t], stored[:, t], state.detach() if t <= skip else state)
            output, state = self.memory(row, state)
            outputs.append(output)
            states.append(state)
        return torch.cat([x, torch.stack(outputs, 1).flatten(0, 1)], -1), torch.stack(states, 1)
