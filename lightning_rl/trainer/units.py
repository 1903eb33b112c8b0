"""Which modules and parameters are sharded, given the units that an agent names."""

import collections
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from lightning_rl.errors import ConfigError
from lightning_rl.networks.target import Target

Units: TypeAlias = Mapping[nn.Module, Mapping[str, ParallelStyle] | None]


def completed(agent: nn.Module, units: Units, tensor_parallel_size: int) -> dict[nn.Module, Any]:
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


def held_by_one(agent: nn.Module, units: Units) -> set[nn.Parameter]:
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


def check_targets(agent: nn.Module) -> None:
    """Refuse a target network whose shards are not those of its source."""
    for name, target in agent.named_modules():
        for pair in target.pairs()[0] if isinstance(target, Target) else ():
            if len({getattr(parameter, "placements", None) for parameter in pair}) > 1:
                raise ConfigError(
                    f"configure_sharding: {name} follows a part of a unit, and cannot be sharded like it. "
                    "Make that part a unit of its own."
                )
