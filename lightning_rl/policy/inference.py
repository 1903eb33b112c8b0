"""Acting on raw observations from the user, one or a batch, as a deployed agent does."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from lightning_rl.core.aliases import ActingState, ActionMask, Observation, StateDict
from lightning_rl.core.fields import EXPLORATION, MASK, STATE, Fields, Step, flatten, nest
from lightning_rl.envs.checks import outside
from lightning_rl.envs.codec import Codec, codec_of
from lightning_rl.envs.faults import Fault
from lightning_rl.envs.layout import ActionCaster, Layout
from lightning_rl.envs.ragged import ragged_reader
from lightning_rl.envs.reading import Reader
from lightning_rl.errors import ConfigError, suggestion
from lightning_rl.networks.distributions import probabilities
from lightning_rl.networks.modes import Mode
from lightning_rl.policy.policy import Behaviour, Policy
from lightning_rl.specs import ITEMS, EnvSpec, Key, Space, pick


@dataclasses.dataclass(frozen=True)
class Inference:
    """A policy, with the reading and checking of raw inputs around it.

    Attributes:
        policy: What acts.
        spec: The agent's spaces, which say what is text.
        like: Has the device and the type of floats, for a policy without parameters.
        estimates: Gives the values of a step and its action, in the units of the env's rewards.
        owner: Has the policy and all networks that `estimates` reads.
    """

    policy: Policy
    spec: EnvSpec
    like: Tensor
    estimates: Callable[[Step, Any], dict[str, Tensor]]
    owner: nn.Module

    def act(
        self, observation: Observation, deterministic: bool, action_mask: ActionMask, state: ActingState
    ) -> Any:
        """See `RLModule.act`."""
        if codec := codec_of(self.policy.actor):
            own = state if isinstance(state, dict) else {}
            return self._coded(codec, [observation], deterministic, action_mask, [own])[0]
        action = self.numeric_action(observation, deterministic, action_mask, state)
        if not (spec := self.spec).text_columns:
            return action
        parts = {key: pick(action, path) for key, path, _ in spec.action.leaves(("action",))}
        return spec.action.assemble(
            ("action",),
            lambda key, _: texts[parts[key]] if (texts := spec.texts(".".join(key))) else parts[key],
        )

    @torch.no_grad()
    def numeric_action(
        self, observation: Observation, deterministic: bool, action_mask: ActionMask, state: ActingState
    ) -> Any:
        """Like `act`, but with numbers where a table had texts, as an env takes them."""
        inputs = self.read(observation, action_mask, state, batch=())
        chosen = self._run(inputs, deterministic, state, estimate=False)
        cast = ActionCaster(self.policy.spec.action)
        return cast.one(cast({key: value.cpu().numpy() for key, value in chosen.items()}), 0)

    def actions(
        self, observations: Observation, deterministic: bool, action_mask: ActionMask, state: ActingState
    ) -> Any:
        """See `RLModule.forward`."""
        if codec := codec_of(self.policy.actor):
            if not isinstance(observations, (list, tuple)) or not observations or state is not None:
                raise ConfigError("This actor takes a list of observations, and no state. For one, use act.")
            return self._coded(codec, observations, deterministic, action_mask, [{} for _ in observations])
        outputs = self._on_batch(observations, deterministic, action_mask, state, estimate=False)
        return self.policy.spec.action.assemble(("action",), lambda key, _: outputs[key])

    @torch.no_grad()
    def predict(
        self, observations: Observation, deterministic: bool, action_mask: ActionMask, state: ActingState
    ) -> TensorDict:
        """See `RLModule.predict`."""
        if codec_of(self.policy.actor):
            raise ConfigError("predict gives tensors, and this actor's actions are none. Call agent(inputs).")
        outputs = self._on_batch(observations, deterministic, action_mask, state, estimate=True)
        return TensorDict(nest(outputs), [len(next(iter(outputs.values())))])

    def infer(self, inputs: Fields, behaviour: Behaviour, *, estimate: bool) -> Fields:
        """`action` and any states under `next`; if asked, also estimates, `probabilities` and extras."""
        step, distribution, chosen = self.policy.decide(inputs, behaviour)
        outputs = {key: value for key, value in chosen.items() if key[0] == "action"}
        outputs |= {("next", *key): chosen[key] for key in (STATE, EXPLORATION) if key in chosen}
        if estimate:
            clipped = self._cast(outputs)
            action = nest({key: value.to(outputs[key].dtype) for key, value in clipped.items()})["action"]
            # ONNX's optimizer breaks a graph in which callers clip the same tensor once more.
            outputs |= clipped | {key: chosen[key] for key in self.policy.extras}
            outputs |= {(name,): value for name, value in self.estimates(step, action).items()}
            if (chances := probabilities(distribution)) is not None:
                outputs |= flatten(chances, ("probabilities",))
        return outputs

    @torch.no_grad()
    def _coded(
        self,
        codec: Codec,
        given: Sequence[Any],
        deterministic: bool,
        mask: ActionMask,
        states: list[StateDict],
    ) -> list[Any]:
        arrays = np.stack(list(map(codec.encode, given, states)))
        inputs = self.read(arrays, mask, None, batch=(len(arrays),))
        actions = self._run(inputs, deterministic, None, estimate=False)["action",]
        return list(map(codec.decode, actions.cpu().numpy(), states))

    def _run(self, inputs: Fields, deterministic: bool, state: ActingState, *, estimate: bool) -> Fields:
        if (explorer := self.policy.explorer) and not deterministic:
            rows = len(next(iter(inputs.values())))
            kept = state if isinstance(state, dict) else {}
            inputs[EXPLORATION] = kept.get("exploration", self.like.new_zeros(rows, explorer.state_size))
        with Mode(self.owner if estimate else self.policy, training=False):
            outputs = self.infer(inputs, "exploit" if deterministic else "explore", estimate=estimate)
        noise, memory = outputs.pop(("next", *EXPLORATION), None), outputs.get(("next", *STATE))
        if isinstance(state, dict):
            state |= {
                name: new.detach()
                for name, new in (("memory", memory), ("exploration", noise))
                if new is not None
            }
        return outputs

    def _on_batch(
        self, given: Any, deterministic: bool, mask: ActionMask, state: ActingState, *, estimate: bool
    ) -> Fields:
        space = self.policy.spec.observation
        if isinstance(given, (list, tuple)) and len(given) == 1 and isinstance(given[0], Tensor):
            is_one_row = space.kind == "Sequence" and given[0].ndim == 1 + len(space[ITEMS].shape)
            given = given if space.kind == "Tuple" or is_one_row else given[0]  # From a `TensorDataset`.
        if _is_step(given, space):
            if mask is None and (self.spec.action_mask or not self.spec.choose_from):
                mask = given.get("action_mask", None)
            state = given.get("state", None) if state is None else state
            given = given["observation"]
        given = _renested(given, space)
        try:
            plain = (path for _, path, leaf in space.leaves(()) if not leaf.is_ragged)
            batch = tuple(np.shape(pick(given, next(plain))))[:1] or (1,)
        except (KeyError, IndexError, TypeError, StopIteration):
            batch = (1,)  # The reader names what is missing.
        if isinstance(given, (Tensor, np.ndarray)) and given.shape == space.shape != ():
            raise ConfigError(
                f"The observations have the shape {space.shape}, which is not a batch. For one, use act."
            )
        inputs = self.read(given, mask, state, batch=batch)
        outputs = self._run(inputs, deterministic, state, estimate=estimate)
        return outputs | self._cast(outputs)

    def _cast(self, outputs: Fields) -> Fields:
        """The actions among these, as the env's space contains them."""
        return ActionCaster(self.policy.spec.action, next(iter(outputs.values())).device)(outputs)

    def read(
        self, observation: Observation, mask: ActionMask, state: ActingState, *, batch: tuple[int, ...]
    ) -> Fields:
        """The policy's `[rows, ...]` inputs, checked and on its device. An empty `batch` is one row."""
        spec, size = self.policy.spec, self.policy.state_size
        floats = (tensor for tensor in (*self.policy.parameters(), self.like) if tensor.is_floating_point())
        like = next(tensor for tensor in floats if tensor.dtype != torch.bfloat16)  # Such weights are frozen.
        if mask is not None and not spec.action_mask:
            raise ConfigError("action_mask: this agent was trained without masks.")
        layout, inputs = Layout(spec, floats=like.dtype), {}
        observation = _numbered(observation, spec, ("observation",)) if spec.categories else observation
        try:
            info = {spec.action_mask or "": mask}
            values = Reader(layout, batch)(observation, info)
            ragged = _read_ragged(layout, observation, info, batched=bool(batch))
        except Fault as fault:
            raise fault.placed("", "The caller") from fault.__cause__
        for key, (_, dtype) in layout.inputs().items():
            if not isinstance(value := values[key], Tensor):
                value = torch.from_numpy(np.array(value))
            inputs[key] = (value if batch else value[None]).to(dtype).to(like.device)
        inputs |= {key: value.to(like.device) for key, value in ragged.items()}
        if ragged and len({value.shape[0] for value in inputs.values()}) > 1:
            rows = ", ".join(f"{len(value)} in {'.'.join(key)}" for key, value in inputs.items())
            raise ConfigError(f"The parts of the observations differ in their numbers of rows: {rows}.")
        if not torch.compiler.is_compiling():  # An export has no values to look at.
            _check_values(inputs, spec)
        if size:
            if state is None:
                raise ConfigError(
                    "state: this agent has a memory or a state. Make `state = {}` at the start of each "
                    "episode, and pass it to every call."
                )
            shape = (next(iter(inputs.values())).shape[0], size)
            memory = state.get("memory", like.new_zeros(shape)) if isinstance(state, dict) else state
            inputs[STATE] = torch.as_tensor(memory).to(like.dtype).to(like.device)
            if inputs[STATE].shape != shape:
                raise ConfigError(
                    f"state has the shape {tuple(inputs[STATE].shape)}, and these rows need {shape}."
                )
        return inputs


def _read_ragged(layout: Layout, observation: Observation, info: Any, *, batched: bool) -> Fields:
    if not layout.ragged():
        return {}
    reader = ragged_reader(layout)
    return reader.batch(observation, info) if batched else reader.stack([reader.one(observation, info)])


def _is_step(given: Any, space: Space) -> bool:
    """Whether observations lie under the key `observation`, which a Dict space may have as its own too."""
    if not isinstance(given, (Mapping, TensorDict)) or "observation" not in given.keys():  # noqa: SIM118
        return False
    own = {str(name) for name, _ in space.children}
    inner: Any = getattr(given["observation"], "keys", tuple)()
    return "observation" not in own or own <= {*map(str, inner)}


def _renested(given: Any, space: Space) -> Any:
    """A TensorDict has only text for keys, where a Tuple has positions and a Dict may have numbers."""
    if space.is_ragged or not (space.children and isinstance(given, TensorDict)):
        return given
    return {n: _renested(given[str(n)], part) for n, part in space.children if str(n) in given.keys()}  # noqa: SIM118


def _numbered(observation: Observation, spec: EnvSpec, key: Key) -> Any:
    """An observation in which the texts of a log's categories are replaced by their numbers."""
    if isinstance(observation, Mapping):
        return {name: _numbered(part, spec, (*key, str(name))) for name, part in observation.items()}
    labels = spec.texts(".".join(key)) or spec.categories.get(key[-1])
    if not labels or isinstance(observation, Tensor) or np.asarray(observation).dtype.kind not in "UO":
        return observation
    places = {label: place for place, label in enumerate(labels)}
    if unknown := [text for text in np.ravel(observation).tolist() if text not in places]:
        text = unknown[0]
        hint = suggestion(str(text), labels)
        raise ConfigError(f"{key[-1]} is {text!r}, which is none of {', '.join(labels[:30])}.{hint}")
    return np.vectorize(places.get)(observation)


def _check_values(inputs: Fields, spec: EnvSpec) -> None:
    for key, leaf in spec.observations.items():
        if not (leaf.is_box or leaf.is_ragged) and (bad := outside(leaf, inputs[key])).any():
            problem = f"{'.'.join(key)} holds {inputs[key][bad][0]}, which is outside its space {leaf}."
            if spec.texts(".".join(key)):  # Unlike an env, a table cannot have shown such a value.
                raise ConfigError(problem)
            warnings.warn(f"{problem} All such values look alike to the agent.", stacklevel=1)
    for key, value in inputs.items():
        if not value.isfinite().all():
            raise ConfigError(f"{'.'.join(key)} holds a NaN or an infinity.")
    if MASK in inputs and not inputs[MASK].any(-1).all():
        items = spec.choose_from and not spec.action_mask
        raise ConfigError(
            f"{spec.choose_from} has no item to choose." if items else "action_mask allows no action."
        )
