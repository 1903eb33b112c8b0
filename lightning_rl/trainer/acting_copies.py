"""The whole copies of sharded policies, which act in their place."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_rl.core import private_torch, shards
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError, RunError
from lightning_rl.policy.policy import Policy

_PLAIN = (int, float, str, Tensor, type(None))


class ActingCopies:
    """Made before the policies are sharded, and started after. Every rank must call each method but `of`.

    A sharded network runs only if all ranks call it. Envs take different numbers of steps on each, so they
    get a copy of the policy. It is whole between updates, and takes no memory during them.
    """

    def __init__(self, policies: Sequence[Policy], sharded: set[nn.Parameter], ranks: Ranks) -> None:
        self._ranks, self._is_gathered = ranks, False
        self._copies = {policy: copy_without(sharded, policy, share_modules=True) for policy in policies}
        twins = (zip(own.modules(), other.modules(), strict=True) for own, other in self._copies.items())
        self._modules = [(own, other) for pairs in twins for own, other in pairs if own is not other]

    def start(self, device: torch.device) -> None:
        """The policies are sharded, and have their weights."""
        self._members = {policy: list(policy.parameters()) for policy in self._copies}
        for copied in self._copies.values():
            copied.to(device)
        self.gather()

    def of(self, policy: Policy) -> Policy:
        """The whole copy of a policy. Any rank may call this by itself."""
        if not self._is_gathered:
            raise RunError("A sharded agent cannot act during an update. Do it in a hook of the batch.")
        if self._marks != self._present_marks():
            raise RunError(
                "A sharded agent's weights have been edited, and it can act on them only once the next batch "
                "or evaluation has begun. Act before the edit, or save a checkpoint and load that."
            )
        self._follow_attributes()
        return self._copies[policy]

    def release(self) -> None:
        """Free the copies' memory, for updates."""
        self._is_gathered = False
        for own, copied in self._pairs():
            if shards.is_sharded(own):
                copied.data = copied.new_empty(0)

    def gather(self) -> None:
        """Give the copies the present weights."""
        self.release()
        with torch.inference_mode(False), torch.no_grad():
            for own, copied in self._pairs():
                copied.data = shards.whole(own) if shards.is_sharded(own) else own.detach()
        self._marks, self._is_gathered = self._present_marks(), True
        self._follow_attributes()

    def refresh(self) -> None:
        """`gather`, if the user's code has changed any weights in place."""
        is_stale = not self._is_gathered or self._marks != self._present_marks()
        if any(self._ranks.exchange(is_stale)[0]):
            self.gather()
        self._follow_attributes()

    def _present_marks(self) -> list[object]:
        """An edit through `.data` leaves the version alone, so the sums count too."""
        own = [tensor for tensor, _ in self._pairs() if shards.is_sharded(tensor)]
        sums = torch.stack([shards.local(tensor).sum().float() for tensor in own] or [torch.zeros(())])
        return [*map(private_torch.version, own), *sums.view(torch.int32).tolist()]

    def _follow_attributes(self) -> None:
        """Pass on what a callback has set on the modules that the copies do not share."""
        for own, copied in self._modules:
            plain = {name: value for name, value in vars(own).items() if isinstance(value, _PLAIN)}
            vars(copied).update(plain, training=copied.training)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for policy, copied in self._copies.items():
            if list(map(id, policy.parameters())) != list(map(id, self._members[policy])):
                raise ConfigError("The layers of a sharded policy cannot be replaced. Do it before the fit.")
            theirs = named_tensors(copied)
            pairs = ((tensor, theirs[name]) for name, tensor in named_tensors(policy).items())
            yield from ((own, other) for own, other in pairs if own is not other)


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def copy_without(sharded: set[nn.Parameter], module: nn.Module, *, share_modules: bool) -> Any:
    """A copy in which these parameters are empty, and which shares all other tensors."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in named_tensors(module).values()}
    memo |= {id(p): nn.Parameter(p.new_empty(0), p.requires_grad) for p in sharded}
    memo |= {id(value): None for value in vars(module).values() if isinstance(value, DeviceMesh)}
    if share_modules:
        memo |= {id(part): part for part in module.modules() if sharded.isdisjoint(part.parameters())}
    return copy.deepcopy(module, memo)
