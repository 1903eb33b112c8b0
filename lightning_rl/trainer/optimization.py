"""The user's optimizers for the length of a fit, and keeping the update engine in step with them."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_rl.checkpoint.migrations import outline_by_order
from lightning_rl.compiler.graph import Graph
from lightning_rl.compiler.tracing import Snapshot, is_users
from lightning_rl.core import private_torch
from lightning_rl.core.aliases import Checkpoint, StateDict
from lightning_rl.errors import ConfigError
from lightning_rl.trainer import private_lightning
from lightning_rl.trainer.agent import AgentInternals
from lightning_rl.trainer.gradient_hooks import LightningHooks
from lightning_rl.trainer.rates import Rates
from lightning_rl.trainer.schedulers import Schedulers
from lightning_rl.update import optimizer_state
from lightning_rl.update.engine import Engine
from lightning_rl.update.matching import parameters_of
from lightning_rl.update.microbatches import Microbatches
from lightning_rl.update.objective import Objective
from lightning_rl.update.step import UpdateContext

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Optimization:
    """Made as soon as `configure_optimizers` has run, and started with training.

    Between batches and in hooks, the user's code may freeze, thaw or replace parameters, and change groups
    or state. `catch_up` sees that, and arranges the engine anew.

    Attributes:
        has_users_code: Whether the agent or any part of it is of a user's class.
    """

    def __init__(self, agent: AgentInternals) -> None:
        self._agent, self._module = agent, agent.module
        self._trainer: Any = agent.module.trainer
        self.engine = Engine(compile=agent.compiled)
        self.rates = Rates(agent.agent, agent.optimizer_config, self._trainer.optimizers)
        self._configured = [optimizer_state.settings_of(optimizer) for optimizer in self._trainer.optimizers]
        self._offered = {parameter for parameter in agent.module.parameters() if parameter.requires_grad}
        self._warned: set[str] = set()

    def align(self, checkpoint: Checkpoint, saved: StateDict | None) -> None:
        """Fit a checkpoint's optimizer states to the optimizers, before Lightning loads them."""
        optimizers, states = self._trainer.optimizers, checkpoint["optimizer_states"]
        if states and len(states) != len(optimizers):
            raise ConfigError(
                f"configure_optimizers gives {len(optimizers)} optimizers, and the checkpoint holds "
                f"{len(states)}. Resume with the same ones, or start anew from the weights."
            )
        restored = self._trainer.lr_scheduler_configs[: len(checkpoint["lr_schedulers"])]
        for index, (optimizer, state) in enumerate(zip(optimizers, states, strict=False)):
            scheduled = any(config.scheduler.optimizer is optimizer for config in restored)
            configured = self._configured[index]
            before = saved["optimizers"][index] if saved else self._outline_by_order(optimizer, state)
            states[index] = optimizer_state.align(
                self._module, optimizer, configured, state, before, scheduled=scheduled
            )
            if self._agent.sharding:
                states[index]["state"] = optimizer_state.sharded_for(optimizer, states[index]["state"])

    def _outline_by_order(self, optimizer: Optimizer, state: StateDict) -> dict[str, Any]:
        outline, names = (
            optimizer_state.outline(self._module, optimizer, []),
            {p: n for n, p in self._module.named_parameters()},
        )
        for objective in self._agent.agent.all_objectives():
            if objective.name == getattr(optimizer, "objective_name", None):
                outline["parameters"] = [names.get(parameter) for parameter in objective.parameters()]
        return outline_by_order(outline, optimizer.param_groups[0].keys(), state)

    def start(self, context: UpdateContext, saved: StateDict | None) -> None:
        """Get ready to update, as the run whose `state_dict` is `saved` would have gone on."""
        self._context, self.schedulers = context, Schedulers(self._trainer)
        self._first_switches = self._switches()
        if saved:
            self.schedulers.load_state_dict(saved["schedulers"])
            for kind, (owners, _) in self._switchable().items():
                for name in owners.keys() & saved[kind].keys():
                    setattr(owners[name], kind, saved[kind][name])
        self._arrange()

    def catch_up(self) -> None:
        """Follow whatever the user's code has changed."""
        Graph.recheck()
        if not self._undisturbed():
            self._arrange()

    def refresh(self) -> None:
        """Follow changes to the numbers in parameter groups."""
        if not all([adam.refresh() for adam in self.engine.adams]):  # noqa: C419
            self._arrange()

    def after_update(self) -> None:
        """Step the schedulers, and follow them and the hooks. Needless unless `is_busy`."""
        self.schedulers.after_update(self.engine.updates)
        self.catch_up() if self._hooked else self.refresh()

    @property
    def is_busy(self) -> bool:
        """Whether any of the user's code runs between updates."""
        return self._hooked or any(c.interval == "step" for c in self._trainer.lr_scheduler_configs)

    def _undisturbed(self) -> bool:
        return (
            self._snapshot.holds()
            and self._marks == self._mark()
            and all([adam.refresh() for adam in self.engine.adams])  # noqa: C419
        )

    def _mark(self) -> list[Any]:
        trainer, held = self._trainer, self._parameters
        groups = [(id(o.state), *(id(g["params"]) for g in o.param_groups)) for o in trainer.optimizers]
        trained = [
            *map(Tensor.is_contiguous, self._trained),
            *map(private_torch.gradient_hooks, self._trained),
        ]
        return [
            self._agent.agent.max_grad_norm,
            id(trainer.callbacks),
            *groups,
            *map(_REQUIRES_GRAD, held),
            *trained,
        ]

    def _arrange(self) -> None:
        agent, optimizers, plan = self._module, self._trainer.optimizers, self._agent.update_plan()
        self._adopt([part for objective in plan.objectives for part in objective.divided()])
        hooks = LightningHooks(agent, self._context.backend, self._undisturbed)
        self._hooked = bool(hooks)
        pieces = self._context.microbatches
        context = dataclasses.replace(
            self._context,
            max_grad_norm=self._agent.agent.max_grad_norm,
            hooks=hooks or None,
            microbatches=pieces and Microbatches(pieces.size, dict(agent.named_buffers())),
        )
        self.engine.arrange(plan, optimizers, context)
        steps = self.engine.steps
        self._parameters = list(agent.parameters())
        self.has_users_code = any(is_users(type(module).__module__) for module in agent.modules())
        self._trained = list({parameter: None for step in steps for parameter in step.parameters})
        self._warn_of_idle(plan.objectives)
        watched = [table for module in agent.modules() for table in private_torch.members(module) if table]
        watched += [optimizers, self._trainer.callbacks]
        for optimizer in optimizers:
            private_torch.mark_stepped(optimizer)
            watched += [optimizer.param_groups, *(group["params"] for group in optimizer.param_groups)]
            watched += private_torch.step_hooks(optimizer)
        for adam in self.engine.adams:  # Any other optimizer reads its state anew at each step.
            watched += [adam.state, *(adam.state[parameter] for parameter in adam.parameters)]
        self._snapshot = Snapshot({id(container): container for container in watched}.values())
        self._marks = self._mark()

    def _adopt(self, objectives: Sequence[Objective]) -> None:
        """Give parameters that have thawed or are new to the optimizers that the agent made itself."""
        agent, optimizers = self._agent, self._trainer.optimizers
        known = self._offered.union(*map(parameters_of, optimizers))
        for objective in objectives:
            for optimizer in (o for o in optimizers if getattr(o, "objective_name", None) == objective.name):
                for parameter in (p for p in objective.parameters() if p not in known):
                    agent.optimizer_config.group_for(objective, agent.parts(), optimizer, parameter)[
                        "params"
                    ].append(parameter)
                    self._offered.add(parameter)

    def _warn_of_idle(self, objectives: Sequence[Objective]) -> None:
        asked = {parameter for objective in objectives for parameter in objective.parameters()}
        held = {parameter for optimizer in self._trainer.optimizers for parameter in parameters_of(optimizer)}
        for idle, why in ((asked - held, "no optimizer holds"), (held - asked, "no objective trains")):
            named = self._module.named_parameters()
            names = [name for name, p in named if p in idle and p.requires_grad and name not in self._warned]
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                rank_zero_warn(f"{names[0]}{more} will not be trained: they are not frozen, but {why} them.")
                self._warned.update(names)

    def _switchable(self) -> dict[str, tuple[dict[str, Any], dict[str, bool]]]:
        """By the name of a switch: the things that have it, and how each is set."""
        parameters, modules = dict(self._module.named_parameters()), dict(self._module.named_modules())
        return {
            "requires_grad": (parameters, {name: p.requires_grad for name, p in parameters.items()}),
            "training": (modules, private_lightning.training_modes(self._trainer)),
        }

    def _switches(self) -> dict[str, dict[str, bool]]:
        return {kind: values for kind, (_, values) in self._switchable().items()}

    def _switched(self) -> dict[str, dict[str, bool]]:
        """What has been frozen, thawed or put in another mode since training began."""
        return {
            kind: {name: on for name, on in values.items() if on != self._first_switches[kind].get(name, on)}
            for kind, values in self._switches().items()
        }

    def state_dict(self) -> StateDict:
        """What Lightning does not save, for `align` and `start`."""
        optimizers = self._trainer.optimizers
        configured = [*self._configured, *[[]] * len(optimizers)]
        outlines = [
            optimizer_state.outline(self._module, *pair) for pair in zip(optimizers, configured, strict=False)
        ]
        return {"optimizers": outlines, "schedulers": self.schedulers.state_dict()} | self._switched()
