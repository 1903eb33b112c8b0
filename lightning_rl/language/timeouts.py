"""A time limit for a call of the user's code."""

import concurrent.futures
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any


class _Late(BaseException):
    """Interrupts a call. An `except Exception` within it does not catch this."""


def within(timeout: float | None, call: Callable[[], Any]) -> Any:
    """The call's result, or a `TimeoutError` if it is late, even where it could not be interrupted."""
    if timeout is None:
        return call()
    has_alarm = sys.platform != "win32" and threading.current_thread() is threading.main_thread()
    start = time.monotonic()
    try:
        result = (_with_alarm if has_alarm else _in_thread)(timeout, call)
        if time.monotonic() - start <= timeout:
            return result
    except _Late:
        pass
    except SystemExit as error:
        raise RuntimeError(repr(error)) from error
    raise TimeoutError(f"it took more than reward_timeout={timeout:g} seconds")


def _with_alarm(timeout: float, call: Callable[[], Any]) -> Any:
    """Regular expressions and arithmetic on huge integers let no other thread run, but they heed signals."""
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Late

    timer, handler = signal.setitimer(signal.ITIMER_REAL, 0), signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, timeout, timeout)  # It repeats, in case the call catches it.
        return call()
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def _in_thread(timeout: float, call: Callable[[], Any]) -> Any:
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()
    # Each thread has its own grad mode and CUDA device. A worker may not have imported torch.
    torch: Any = sys.modules.get("torch")
    has_grad = torch and torch.is_grad_enabled()
    device = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if torch:
                torch.set_grad_enabled(has_grad)
            if device is not None:
                torch.cuda.set_device(device)
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    # An executor's thread would keep the process from ending.
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(timeout)
    if not result.done():
        # This ends an endless loop in Python, which would slow down the rest of the run.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
        raise _Late
    return result.result()
