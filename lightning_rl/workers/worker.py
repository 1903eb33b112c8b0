"""A spawned process that hosts an object, and the handle that calls it."""

import contextlib
import dataclasses
import functools
import io
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from lightning_rl.envs.faults import Fault
from lightning_rl.errors import RLError, RunError
from lightning_rl.workers.cpus import Role
from lightning_rl.workers.placement import assume, inherited
from lightning_rl.workers.shared import SharedArrays

# An empty message asks for a step, or reports one done, so that nothing is pickled for it.
_STEP, _STOP = b"", b"."
# Importing torch on a busy machine must not count as a hang.
_START_SECONDS = 300.0
# How long an env may take to close.
_CLOSE_SECONDS = 30.0
# A process that an env has forked keeps our pipes open, so a death is looked for this often.
_POLL_SECONDS = 0.1
_SHIELDED = (signal.SIGINT, signal.SIGTERM)


class WorkerLost(RunError):
    """A worker died, or did not answer in time."""


class WorkerError(RuntimeError):
    """Code in a worker raised. The message holds its traceback."""


@dataclasses.dataclass(frozen=True)
class Supervision:
    """How workers are run and watched.

    Attributes:
        placement: Their CPUs, threads and niceness.
        timeout: The seconds that one may take to answer.
        restarts: How many lost workers may be replaced.
        repeats_calls: Whether a replacement's envs may be given the calls that the lost ones had.
    """

    placement: Role
    timeout: float
    restarts: int
    repeats_calls: bool


class Worker:
    """Runs `host(arrays)` in a new process. Requests are answered in order.

    Args:
        name: What errors call it.
        host: Builds the hosted object, which has `step` and `close`. Lambdas and closures work.
        shared: The memory whose arrays the host is given.
        supervision: Its placement and timeout.
        first_env: The number of its first env, for the faults that it reports.
    """

    def __init__(
        self,
        name: str,
        host: Callable[..., Any],
        shared: SharedArrays,
        supervision: Supervision,
        first_env: int,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self._timeout, self._first_env = name, supervision.timeout, first_env
        self._connection, theirs = context.Pipe()
        method = multiprocessing.get_start_method(allow_none=True)
        arguments = (theirs, cloudpickle.dumps(host), shared, supervision.placement, method)
        self.process = context.Process(target=_serve, args=arguments, name=name)
        with inherited(supervision.placement), theirs:
            self.process.start()
        # Python waits for its children at exit, and a worker ignores SIGTERM.
        self._kill = multiprocessing.util.Finalize(self, _kill, (self.process,), exitpriority=10)
        self._started = False

    def step(self) -> None:
        """Ask for the host's `step`, whose result is its warnings, or None."""
        self._send(_STEP)

    def call(self, method: str, *arguments: Any) -> None:
        """Ask for any other method."""
        self._send(pickle.dumps((method, arguments)))

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `result` reports a dead worker.
            self._connection.send_bytes(message)

    def result(self) -> Any:
        """Wait for the answer to the oldest open request."""
        if not self._started:
            self._receive(max(self._timeout, _START_SECONDS))
            self._started = True
        return self._receive(self._timeout)

    def _receive(self, timeout: float) -> Any:
        try:
            deadline = time.monotonic() + timeout
            while not self._connection.poll(min(timeout, _POLL_SECONDS)):
                if not self.process.is_alive() and not self._connection.poll():
                    raise EOFError
                if time.monotonic() > deadline:
                    self._kill()
                    raise WorkerLost(f"{self.name} did not answer within worker_timeout={timeout:g} s.")
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._kill()
            hint = "" if self._started else " A script needs `if __name__ == '__main__':`."
            raise WorkerLost(f"{self.name} died with exit code {self.process.exitcode}.{hint}") from None
        if message == _STEP:
            return None
        result, error = pickle.loads(message)
        for fault in (error, *(result if isinstance(result, list) else ())):
            if isinstance(fault, Fault) and fault.env is not None:
                fault.at(self._first_env)
        if error is None:
            return result
        raise error if isinstance(error, RLError) else WorkerError(f"{self.name} raised:\n{error}")

    def hang_up(self) -> None:
        """Tell the worker to close its host and exit."""
        self._send(_STOP)
        self._connection.close()

    def join(self) -> None:
        """After `hang_up`, give the worker time to close its envs, then make sure that it is gone."""
        deadline = time.monotonic() + min(max(self._timeout, 5), _CLOSE_SECONDS)
        while self.process.is_alive() and time.monotonic() < deadline:
            self.process.join(_POLL_SECONDS)
        self._kill()


def _kill(process: multiprocessing.process.BaseProcess) -> None:
    process.kill()
    process.join()


def _exit_with_parent() -> None:
    parent, first = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    while parent.is_alive() and os.getppid() == first:
        parent.join(10 * _POLL_SECONDS)
    os._exit(1)


def _behave_as_inline(start_method: str | None) -> None:
    """Let an env's prints and subprocesses work as they would in the learner's process."""
    # A terminal or a scheduler signals the whole job, and the learner needs us for its last save. Unlike
    # SIG_IGN, a handler that does nothing is not inherited by the programs that an env starts.
    for number in _SHIELDED:
        usual = signal.signal(number, lambda *_: None)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=functools.partial(signal.signal, number, usual))
    multiprocessing.set_start_method(start_method, force=True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _serve(
    connection: Connection, payload: bytes, shared: SharedArrays, placement: Role, start_method: str | None
) -> None:
    _behave_as_inline(start_method)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        with (
            assume("collector", placement),
            contextlib.closing(pickle.loads(payload)(shared.views())) as host,
        ):
            answer = _STEP
            while True:
                start = time.perf_counter()
                try:
                    connection.send_bytes(answer)
                    request = connection.recv_bytes()
                except (EOFError, OSError):
                    break
                if request == _STOP:
                    break
                if request == _STEP:
                    faults = host.step(time.perf_counter() - start)
                    answer = pickle.dumps((faults, None)) if faults else _STEP
                else:
                    method, arguments = pickle.loads(request)
                    answer = pickle.dumps((getattr(host, method)(*arguments), None))
    except Exception as error:
        report = error if isinstance(error, RLError) else traceback.format_exc()
        with contextlib.suppress(OSError):
            connection.send_bytes(pickle.dumps((None, report)))
