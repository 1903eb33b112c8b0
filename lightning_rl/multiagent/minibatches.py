"""One role's rows from a minibatch of joint rows, as `multiagent.chain` stores them."""

import torch
from tensordict import TensorDict
from torch import Tensor

from lightning_rl.core.fields import RESTART, REWARD, VALID, WEIGHT, Fields, flatten, to_tensordict
from lightning_rl.multiagent.joint import ROLES


def role_rows(batch: TensorDict, role: str) -> TensorDict:
    """`[rows * agents]` from `[rows]`, or `[sequences * agents, time]`. Absent agents weigh 0."""
    own, axis = flatten(batch[ROLES, role]), batch.ndim
    valid, weight = own.pop(VALID), batch.get(WEIGHT, None)
    own[WEIGHT] = valid.to(own[REWARD].dtype) if weight is None else valid * weight.unsqueeze(axis)
    if axis == 2:
        own[RESTART] = batch[RESTART].unsqueeze(2) | ~valid.roll(1, 1)
    return to_tensordict({key: value.movedim(axis, 1).flatten(0, 1) for key, value in own.items()})


def joint_fields(rows: TensorDict, role: str, items: int) -> Fields:
    """Undo `role_rows` for a minibatch of `items` rows or sequences."""
    own = {key: value for key, value in flatten(rows).items() if key not in (WEIGHT, RESTART)}
    return {(ROLES, role, *k): v.unflatten(0, (items, -1)).movedim(1, rows.ndim) for k, v in own.items()}


def by_step(values: Tensor, batch: TensorDict, role: str) -> Tensor:
    """`[steps, agents]`, from one value for each row that a loss has got of `role_rows(batch, role)`."""
    agents = batch[(ROLES, role, *VALID)].shape[batch.ndim]
    return torch.transpose(values.reshape(len(batch), agents, -1), 1, 2).flatten(0, 1)
