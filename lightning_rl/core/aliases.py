"""Names for values whose shape a type checker cannot know."""

from collections.abc import Hashable
from typing import Any, TypeAlias

#: What a `state_dict` gives: tensors, arrays and plain data, nested in any way.
StateDict: TypeAlias = dict[str, Any]
#: Lightning's whole dictionary. See docs/checkpoints.md.
Checkpoint: TypeAlias = dict[str, Any]
#: Raw arrays, tensors or texts, nested as the observation space is.
Observation: TypeAlias = Any
#: True for each legal action. In a parallel env, `act` takes a dictionary of them.
ActionMask: TypeAlias = Any
#: What a caller keeps for an agent with a memory: a dictionary, or for a batch also a tensor.
ActingState: TypeAlias = Any
#: What an env with several agents calls one of them.
PlayerName: TypeAlias = Hashable
