"""Independent random streams from one seed, and the state of the global generators."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from lightning_rl.core.aliases import StateDict


def derive(seed: int, purpose: str, *indices: int) -> int:
    """A 31-bit seed of its own for each purpose and index. `seed + index` would overlap."""
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *indices))
    return int(sequence.generate_state(1)[0] >> 1)


def seed_globals(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_state(device: torch.device) -> StateDict:
    """The state of the global generators, that of `device` included."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_globals(state: StateDict, device: torch.device) -> None:
    """Undo `global_state`. A device of another type keeps the state that it has."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextlib.contextmanager
def isolated(seed: int, device: torch.device) -> Iterator[None]:
    """Run with the global generators seeded, then put them back as they were.

    They are those of the CPU, of `device`, and of every CUDA device once CUDA is in use, since an env may
    draw on another device than the agent's. `torch.manual_seed` would also reach the others.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    states = {each: global_state(each) for each in (device, *(torch.device("cuda", i) for i in gpus))}
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if device.type == "mps":
        torch.mps.manual_seed(seed)
    try:
        yield
    finally:
        for each, state in states.items():
            restore_globals(state, each)
