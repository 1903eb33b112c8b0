"""Compiling a function of tensors, its backward pass and its in-place updates as one graph."""

import contextlib
import gc
import importlib.util
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from lightning_rl.compiler.rewrites import REWRITES
from lightning_rl.compiler.tracing import Accesses
from lightning_rl.core.fields import Fields
from lightning_rl.core.private_torch import TorchDispatchMode, compile_graph, fake_tensor, is_mutating
from lightning_rl.errors import ConfigError

# A value that changes within this many batches, that many times in a row, is not worth a new graph.
_SHORT_LIFE, _MOST_SHORT_LIVES = 10, 3
_MANY_NODES = 2500
_Compiled: TypeAlias = Callable[..., Sequence[Tensor]]


def require_compiler(device_type: str) -> None:
    """Fail early, and in plain words, where Inductor would fail late."""
    if device_type == "cuda" and importlib.util.find_spec("triton") is None:
        raise ConfigError("compile=True needs Triton on a GPU. Install triton, or set compile=False.")
    default = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", default)
    if shutil.which(compiler) is None:
        raise ConfigError(
            f"compile=True needs a C++ compiler, and {compiler} was not found. Install one (or "
            "point the CXX variable at it), or set compile=False."
        )


class Graph:
    """`function`, traced at its first call and from then on run as compiled code.

    The trace records tensor operations only. Tensors that the function reaches by itself, such as
    parameters and optimizer state, become further inputs, so changes to their contents are seen.
    Python values are frozen, and checked only after `recheck`: if one has changed, the function is
    traced again. Every call must bring the keys, shapes and dtypes of the first. Random numbers come
    from the same generator as in eager mode.

    Args:
        owners: Objects other than modules whose attributes the function reads.
    """

    _rechecks = 0

    def __init__(self, function: Callable[[Fields], Fields], owners: Sequence[object] = ()) -> None:
        self._function, self._owners = function, owners
        self._run: _Compiled | None = None
        self._state: list[Tensor] = []
        self._watched: list[Tensor] = []
        self._addresses: list[int] = []
        self._checked, self._age, self._short_lives = Graph._rechecks, 0, 0

    @staticmethod
    def recheck() -> None:
        """Say that the user's code has run, so every graph must check what it read before its next call."""
        Graph._rechecks += 1

    def __call__(self, inputs: Fields) -> Fields:
        if self._run is not None and self._checked != Graph._rechecks:
            self._check()
        if self._run is None:
            self._run = self._compile(inputs)
        made = self._run(*self._state, *[inputs[key].contiguous() for key in self._taken])
        return {key: inputs[key] for key in self._kept} | dict(zip(self._made, made, strict=True))

    def _check(self) -> None:
        self._checked, self._age = Graph._rechecks, self._age + 1
        if name := self._guard.changed():
            self._short_lives = self._short_lives + 1 if self._age < _SHORT_LIFE else 0
            if self._short_lives == _MOST_SHORT_LIVES:
                raise ConfigError(
                    f"compile=True: the compiled code reads {name}, which keeps changing, and each change "
                    "compiles it anew. Use a Scheduled, change a buffer in place, or set compile=False."
                )
            self._run = None
        elif list(map(Tensor.data_ptr, self._watched)) != self._addresses:
            self._follow_rebinding()

    def _follow_rebinding(self) -> None:
        """After `tensor.data = other`, hand the new memory to the same compiled code, if that is enough."""
        pairs = zip(self._watched, self._addresses, strict=True)
        moved = {id(tensor) for tensor, address in pairs if tensor.data_ptr() != address}
        state = [tensor.detach() for tensor in self._captured]
        layouts = ([(t.shape, t.stride(), t.dtype, t.device) for t in ts] for ts in (state, self._state))
        # The trace may hold an alias of the old memory too, such as the result of reading `.data`.
        left = {_storage(old) for t, old in zip(self._captured, self._state, strict=True) if id(t) in moved}
        aliased = not left.isdisjoint(map(_storage, state)) or not moved <= {*map(id, self._captured)}
        if aliased or next(layouts) != next(layouts):
            self._run = None
            return
        self._state, self._addresses = state, list(map(Tensor.data_ptr, self._watched))
        if isinstance(self._run, CudaGraph):
            self._run.record(state)

    def _compile(self, inputs: Fields) -> _Compiled:
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

        accesses = Accesses()

        def traced(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            with _LeavingState(), _NoRebinding(), accesses.recording():
                for owner in self._owners:
                    accesses.follow(owner, "", None)
                outputs = self._function(dict(given))
            self._kept = [key for key, value in outputs.items() if value is given.get(key)]
            self._made = [key for key in outputs if key not in self._kept]
            return [outputs[key] for key in self._made]

        # Fake tensors leave weights and generators untouched, so the first update, too, is made by
        # the compiled code. A resumed run could not match an unbroken one otherwise.
        examples = [value.clone(memory_format=torch.contiguous_format) for value in inputs.values()]
        try:
            trace = make_fx(traced, REWRITES, "fake", _allow_non_fake_inputs=True)(*examples)
        except (
            GuardOnDataDependentSymNode,
            fake_tensor.DataDependentOutputException,
            fake_tensor.DynamicOutputShapeException,
        ) as error:
            raise ConfigError(
                "compile=True cannot follow code that branches on a tensor's value, or whose shapes "
                "depend on one. Use torch.where and masks there, give torch's distributions "
                "validate_args=False, or set compile=False."
            ) from error
        values = [node.meta.get("val") for node in trace.graph.nodes if node.users]
        uses_cpu = any(isinstance(value, Tensor) and value.is_cpu for value in values)
        module, self._captured, used = _lift(trace)
        self._state = [tensor.detach() for tensor in self._captured]
        self._guard, self._checked, self._age = accesses.guard(), Graph._rechecks, 0
        self._watched = list({id(t): t for t in (*self._captured, *self._guard.tensors)}.values())
        self._addresses = list(map(Tensor.data_ptr, self._watched))
        self._taken = [key for key, needed in zip(inputs, used, strict=True) if needed]
        arguments = [*self._state, *(x for x, needed in zip(examples, used, strict=True) if needed)]
        gpus = {tensor.device for tensor in arguments if tensor.is_cuda}
        on_cpu = all(tensor.is_cpu for tensor in arguments)
        options = {"fallback_random": True, "size_asserts": False, "cpp_wrapper": on_cpu}
        options["pattern_matcher"] = not on_cpu  # On the CPU it would undo our rewrites.
        options["shape_padding"] = False  # It times its choices on random numbers, unless they are cached.
        options["cpp.use_decompose_tanh"] = True  # Through exp: far faster, and within 1e-7.
        options["reorder_for_locality"] = False  # Torch 2.11 would change the order of random draws.
        options["cpp.vec_isa_ok"] = True  # Trust the CPU's flags. Trying each takes seconds.
        # Optimising the code between the kernels takes far longer than it saves, once there is much of it.
        options["cpp_wrapper_build_separate"] = len(module.graph.nodes) > _MANY_NODES
        if gpus:  # Kernels that are chosen by timing them would sum in another order in a resumed run.
            options |= {"deterministic": True, "triton.autotune_pointwise": False}
        with torch.no_grad(), torch.random.fork_rng(devices=list(gpus)):
            compiled = compile_graph(module, list(arguments), options)
        if gpus and uses_cpu:  # A replay would leave out what the CPU does.
            warnings.warn(
                "compile=True: the compiled code uses a tensor on the CPU, so it runs more slowly, without a "
                "CUDA graph. Keep constants and lists of indices in buffers.",
                stacklevel=1,
            )
        return CudaGraph(compiled, arguments, len(self._state)) if gpus and not uses_cpu else compiled


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _LeavingState(TorchDispatchMode):
    """Keeps a trace from changing state. Torch would really run `count.add_(1)`, which has no fake part."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        all_real = not any(isinstance(argument, fake_tensor.FakeTensor) for argument in args)
        if is_mutating(func) and isinstance(args[0], Tensor) and all_real:
            func(torch.ops.aten.alias(args[0]), *args[1:], **kwargs or {})
            return args[0]
        return func(*args, **kwargs or {})


class _NoRebinding(TorchFunctionMode):
    """Refuses `tensor.data = other`, which is no operation that a trace could record."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and not isinstance(args[0], fake_tensor.FakeTensor):  # type: ignore[attr-defined]
            Accesses.refuse("assigns to a tensor's data")
        return func(*args, **kwargs or {})


def _lift(trace: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor], list[bool]]:
    """Make inputs of the tensors that a trace captured, and drop the inputs that it never read.

    Returns the new module, the captured tensors (its first inputs), and which old inputs remain.
    """
    graph = trace.graph
    old_inputs = graph.find_nodes(op="placeholder")
    state: list[Tensor] = []
    inputs: dict[int, fx.Node] = {}
    for node in list(graph.nodes):
        # Values noted by the trace belong to its fake mode, and the compiler makes its own.
        node.meta.clear()
        if node.op == "get_attr":
            tensor = getattr(trace, node.target)
            if id(tensor) not in inputs:
                with graph.inserting_before(old_inputs[0]):
                    inputs[id(tensor)] = graph.placeholder(f"state_{len(state)}")
                state.append(tensor)
            node.replace_all_uses_with(inputs[id(tensor)])
            graph.erase_node(node)
    used = [bool(node.users) for node in old_inputs]
    for node in old_inputs:
        if not node.users:
            graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule({}, graph), state, used


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old CUDA graph during a capture would invalidate that, and garbage may hold one."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
        gc.disable()
        yield


class CudaGraph:
    """Records a compiled function's kernels once and replays them with one launch.

    Args:
        function: Takes `arguments`, and may change the first `state` of them in place.
        arguments: Example arguments. Those after the state become the graph's own input buffers.
        state: How many leading arguments are the same tensors at every call.
    """

    def __init__(self, function: _Compiled, arguments: list[Tensor], state: int) -> None:
        self._function, self._inputs, self._state = function, arguments[state:], state
        self.record(arguments[:state])

    def record(self, state: list[Tensor]) -> None:
        """Record the kernels, on the memory of these leading arguments."""
        function, arguments = self._function, [*state, *self._inputs]
        device = next(tensor.device for tensor in arguments if tensor.is_cuda)
        # Recording needs a warm-up on a side stream. It runs on copies, and leaves no trace.
        with torch.no_grad(), torch.random.fork_rng(devices=[device]):
            stream = torch.cuda.Stream(device)
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                function(*[tensor.clone() for tensor in arguments])
            torch.cuda.current_stream(device).wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            with _without_collection(), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = function(*arguments)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        for buffer, value in zip(self._inputs, arguments[self._state :], strict=True):
            buffer.copy_(value)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
