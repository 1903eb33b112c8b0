"""Making an agent's networks FSDP2 units."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from lightning_rl.core import private_torch, shards
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError
from lightning_rl.policy.policy import Policy
from lightning_rl.trainer.acting_copies import ActingCopies, copy_without, named_tensors
from lightning_rl.trainer.units import Units, check_targets, completed, held_by_one
from lightning_rl.update.sharded import Root
from lightning_rl.update.tensor_parallel import parallelize


class Sharding:
    """Shards an agent that is on the CPU, with the weights of rank 0. Every rank must make one.

    Args:
        agent: Has all networks.
        policies: Those among them that act.
        units: See `RLModule.configure_sharding`.
        mesh: The strategy's.
        ranks: The job's.
        keep_outline: Whether to make `outline`.

    Attributes:
        copies: Those of the policies, which act.
        root: Losses run through it.
        outline: A copy of the agent from before, without the sharded weights.
    """

    def __init__(
        self,
        agent: nn.Module,
        policies: Sequence[Policy],
        units: Units,
        mesh: DeviceMesh,
        device: torch.device,
        ranks: Ranks,
        *,
        keep_outline: bool,
    ) -> None:
        self._ranks = ranks
        self._units = completed(agent, units, mesh["tensor_parallel"].size())
        sharded = held_by_one(agent, self._units)
        self.copies = ActingCopies(policies, sharded, ranks)
        self.outline = copy_without(sharded, agent, share_modules=False) if keep_outline else None
        _take_attributes_of_rank_0(agent, device)
        first = {
            name: (tensor.detach(), tensor.requires_grad) for name, tensor in named_tensors(agent).items()
        }
        kept = {*agent.parameters()} - sharded
        for tensor in (*kept, *agent.buffers()):
            tensor.data = torch.empty_like(tensor, device=device)  # It may have been hollow.
        del sharded
        self.root = self._shard(mesh, kept)
        agent.to(device)
        with torch.no_grad():
            for name, tensor in named_tensors(agent).items():
                value, tensor.requires_grad = first.pop(name)
                dist.broadcast(value := value.to(device).contiguous(), 0)
                shards.local(tensor).copy_(shards.local(shards.like(value, tensor)))
        check_targets(agent)
        self.root(lambda: None)  # FSDP takes the first module that runs for the root.
        self.copies.start(device)

    def _shard(self, mesh: DeviceMesh, kept: set[nn.Parameter]) -> Root:
        is_flat = mesh["tensor_parallel"].size() == 1
        everyone = mesh["data_parallel"] if is_flat else init_device_mesh(mesh.device_type, (mesh.size(),))
        for unit, plan in reversed(self._units.items()):
            options: dict[str, Any] = {"reshard_after_forward": True, "ignored_params": kept}
            if plan:
                parallelize(unit, plan, mesh["tensor_parallel"], self._ranks)
                options["mesh"] = mesh["data_parallel"]
            else:
                options |= {"mesh": everyone, "shard_placement_fn": functools.partial(_cut, everyone.size())}
            unit.register_forward_hook(_seen_by_fsdp)
            fully_shard(unit, **options)
        fully_shard(root := Root(list(self._units)), mesh=everyone, ignored_params=kept)
        return root

    def most(self, count: int) -> int:
        """The highest count of any rank. Every rank must call this."""
        return max(self._ranks.exchange(count)[0])

    def alone(self, function: Callable[..., Any], what: str, *args: Any) -> Any:
        """Call a function that ranks call unequally often, and that must thus not reach a unit."""

        def refuse(*_: object) -> None:
            raise ConfigError(
                f"{what} calls a sharded network, and could wait for ever for the other ranks. "
                "Leave that network out in configure_sharding, or use a checkpoint on one device."
            )

        handles = [unit.register_forward_pre_hook(refuse, prepend=True) for unit in self._units]
        try:
            return function(*args)
        finally:
            for handle in handles:
                handle.remove()


def _take_attributes_of_rank_0(agent: nn.Module, device: torch.device) -> None:
    """A tensor that is neither parameter nor buffer may also have been made from hollow weights."""
    for module in agent.modules():
        for tensor in (value for value in vars(module).values() if type(value) is Tensor):
            dist.broadcast(value := tensor.detach().to(device, copy=True).contiguous(), 0)
            tensor.data = value.to(tensor.device)


def _cut(ranks: int, parameter: nn.Parameter) -> Shard:
    """Along the first dimension, unless that is too short for the ranks, as an ensemble's is."""
    even = (dim for dim, size in enumerate(parameter.shape) if size % ranks == 0)
    return Shard(next(even, 0) if len(parameter) < 4 * ranks else 0)


def _seen_by_fsdp(unit: nn.Module, _: object, output: Any) -> Any:
    """FSDP would miss the gradient of a tensor within an object, or of a view that is changed in place."""
    if not any(isinstance(leaf, Tensor) for leaf in private_torch.tree_leaves(output)):
        raise ConfigError(
            f"configure_sharding: a unit must return tensors, and {type(unit).__name__.removeprefix('FSDP')} "
            f"returns a {type(output).__name__}. Choose the network within it, such as actor.network."
        )

    def own(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) and x.requires_grad and private_torch.is_view(x) else x

    return tuple(map(own, output)) if type(output) is tuple else own(output)
