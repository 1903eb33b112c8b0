"""An agent's networks as FSDP2 units, and the whole copies of its policies that act."""

import collections
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_rl.core import private_torch, shards
from lightning_rl.core.ranks import Ranks
from lightning_rl.errors import ConfigError, RunError
from lightning_rl.networks.target import Target
from lightning_rl.policy.policy import Policy
from lightning_rl.update.sharded import Root
from lightning_rl.update.tensor_parallel import parallelize

Units: TypeAlias = Mapping[nn.Module, Mapping[str, ParallelStyle] | None]
_PLAIN = (int, float, str, Tensor, type(None))


class Sharding:
    """Shards an agent that is on the CPU, with the weights of rank 0. Every rank must call each method.

    A sharded network runs only if all ranks call it. Envs take different numbers of steps on each, so they
    get a copy of the policy. It is whole between updates, and takes no memory during them.

    Args:
        agent: Has all networks.
        policies: Those among them that act.
        units: See `RLModule.configure_sharding`.
        mesh: The strategy's.
        ranks: The job's.
        keep_outline: Whether to make `outline`.

    Attributes:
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
        self._ranks, self._is_gathered = ranks, False
        self._units = _completed(agent, units, mesh["tensor_parallel"].size())
        sharded = _held_by_one(agent, self._units)
        self._copies = {policy: _without(sharded, policy, share_modules=True) for policy in policies}
        twins = (zip(own.modules(), other.modules(), strict=True) for own, other in self._copies.items())
        self._modules = [(own, other) for pairs in twins for own, other in pairs if own is not other]
        self.outline = _without(sharded, agent, share_modules=False) if keep_outline else None
        _take_attributes_of_rank_0(agent, device)
        first = {name: (tensor.detach(), tensor.requires_grad) for name, tensor in _tensors(agent).items()}
        kept = {*agent.parameters()} - sharded
        for tensor in (*kept, *agent.buffers()):
            tensor.data = torch.empty_like(tensor, device=device)  # It may have been hollow.
        del sharded
        self.root = self._shard(mesh, kept)
        for module in (agent, *self._copies.values()):
            module.to(device)
        with torch.no_grad():
            for name, tensor in _tensors(agent).items():
                value, tensor.requires_grad = first.pop(name)
                dist.broadcast(value := value.to(device).contiguous(), 0)
                shards.local(tensor).copy_(shards.local(shards.like(value, tensor)))
        _check_targets(agent)
        self.root(lambda: None)  # FSDP takes the first module that runs for the root.
        self._members = {policy: list(policy.parameters()) for policy in policies}
        self.gather()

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

    def acting(self, policy: Policy) -> Policy:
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
        if self.most(not self._is_gathered or self._marks != self._present_marks()):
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
            theirs = _tensors(copied)
            pairs = ((tensor, theirs[name]) for name, tensor in _tensors(policy).items())
            yield from ((own, other) for own, other in pairs if own is not other)

    def most(self, count: int) -> int:
        """The highest count of any rank."""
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


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _take_attributes_of_rank_0(agent: nn.Module, device: torch.device) -> None:
    """A tensor that is neither parameter nor buffer may also have been made from hollow weights."""
    for module in agent.modules():
        for tensor in (value for value in vars(module).values() if type(value) is Tensor):
            dist.broadcast(value := tensor.detach().to(device, copy=True).contiguous(), 0)
            tensor.data = value.to(tensor.device)


def _completed(agent: nn.Module, units: Units, tensor_parallel_size: int) -> dict[nn.Module, Any]:
    """The units with their like in each target, each before those within it."""
    units, known = dict(units), dict.fromkeys(agent.modules())
    if strange := [unit for unit in units if unit not in known or type(unit).forward is nn.Module.forward]:
        raise ConfigError(
            f"configure_sharding: each unit must be a part of the agent that is called, and a "
            f"{type(strange[0]).__name__} is not."
        )
    if not units:
        raise ConfigError("configure_sharding gives no unit, so nothing would be sharded. Use ddp.")
    if (tensor_parallel_size > 1) != any(units.values()):
        raise ConfigError(
            f"tensor_parallel_size is {tensor_parallel_size}, but configure_sharding gives "
            f"{'a' if any(units.values()) else 'no'} tensor-parallel plan. Set both or neither."
        )
    for target in (module for module in known if isinstance(module, Target)):
        pairs = zip(target.source.modules(), target.network.modules(), strict=True)
        units |= {copied: units[source] for source, copied in pairs if source in units}
    planned = {inner for unit, plan in units.items() if plan for inner in unit.modules() if inner is not unit}
    kept = [unit for unit in known if unit in units and unit not in planned]
    return {unit: units[unit] for unit in sorted(kept, key=lambda unit: -len([*unit.modules()]))}


def _held_by_one(agent: nn.Module, units: Units) -> set[nn.Parameter]:
    """The parameters to shard. FSDP takes no scalar, and none that is also read outside of its unit."""
    holders = collections.defaultdict(set)

    def visit(module: nn.Module, unit: nn.Module | None) -> None:
        unit = module if module in units else unit
        for parameter in module.parameters(recurse=False):
            holders[parameter].add(unit)
        for child in module.children():
            visit(child, unit)

    visit(agent, None)
    return {
        p for p, found in holders.items() if len(found) == 1 and None not in found and p.ndim and p.numel()
    }


def _without(sharded: set[nn.Parameter], module: nn.Module, *, share_modules: bool) -> Any:
    """A copy in which these parameters are empty, and which shares all other tensors."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in _tensors(module).values()}
    memo |= {id(p): nn.Parameter(p.new_empty(0), p.requires_grad) for p in sharded}
    memo |= {id(value): None for value in vars(module).values() if isinstance(value, DeviceMesh)}
    if share_modules:
        memo |= {id(part): part for part in module.modules() if sharded.isdisjoint(part.parameters())}
    return copy.deepcopy(module, memo)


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


def _check_targets(agent: nn.Module) -> None:
    for name, target in agent.named_modules():
        for pair in target.pairs()[0] if isinstance(target, Target) else ():
            if len({getattr(parameter, "placements", None) for parameter in pair}) > 1:
                raise ConfigError(
                    f"configure_sharding: {name} follows a part of a unit, and cannot be sharded like it. "
                    "Make that part a unit of its own."
                )
