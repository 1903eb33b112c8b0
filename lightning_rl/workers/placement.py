"""Giving a process its CPUs, threads and niceness."""

import contextlib
import os
from collections.abc import Iterator

import psutil
import threadpoolctl
import torch

from lightning_rl.errors import ConfigError
from lightning_rl.workers.cpus import Role

_BLAS_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@contextlib.contextmanager
def assume(name: str, planned: Role) -> Iterator[None]:
    """Run this process as planned, then restore its affinity and thread counts.

    Its niceness is restored only if the OS allows that.
    """
    process = psutil.Process()
    with contextlib.ExitStack() as undo:
        if planned.nice is not None:
            before = process.nice()
            try:
                _set_nice(process, planned.nice)
            except (PermissionError, psutil.AccessDenied) as error:
                raise ConfigError(
                    f"roles.{name}.nice: this user may not go from {before} to {planned.nice}."
                ) from error
            undo.enter_context(contextlib.suppress(PermissionError, psutil.AccessDenied))
            undo.callback(_set_nice, process, before)
        if planned.cpus is not None:
            undo.callback(_pin, process, list(os.sched_getaffinity(0)))
            _pin(process, planned.cpus)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(threadpoolctl.threadpool_limits(planned.blas_threads, user_api="blas"))
        torch.set_num_threads(planned.threads or 1)
        yield


@contextlib.contextmanager
def inherited(planned: Role) -> Iterator[None]:
    """Make the libraries of a process that is spawned here start with the planned thread count."""
    before = dict(os.environ)
    os.environ.update(dict.fromkeys(_BLAS_VARIABLES, str(planned.blas_threads)))
    try:
        yield
    finally:
        for variable in _BLAS_VARIABLES:
            del os.environ[variable]
        os.environ.update(before)


def _pin(process: psutil.Process, cpus: list[int]) -> None:
    # Affinity belongs to a thread, and some pools are running already.
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def _set_nice(process: psutil.Process, nice: int) -> None:
    if psutil.WINDOWS:
        raise ConfigError("roles: Windows has no niceness; leave nice unset.")
    process.nice(nice)
