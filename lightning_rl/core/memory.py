"""How much memory a run may still take, and how the process reuses it."""

import pathlib
from collections.abc import Iterator

import numpy as np
import psutil

from lightning_rl.errors import ConfigError


def check_fits(what: str, needed: float, free: float, advice: str = "Lower it.") -> None:
    """Refuse `what`, which starts with the argument's name, if it needs more bytes than are free."""
    if needed > free:
        raise ConfigError(
            f"{what} needs {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free for it. {advice}"
        )


def free_memory(ranks: int = 1, root: pathlib.Path = pathlib.Path("/")) -> float:
    """The bytes left for each of a host's `ranks`. `root` is where its `sys` and `proc` are mounted."""
    return min(min([psutil.virtual_memory().available, *_free_in_cgroups(root)]) / ranks, free_addresses())


def free_addresses() -> float:
    """The bytes left under this process's `ulimit -v`, which mapped files count towards too."""
    process = psutil.Process()
    limit = process.rlimit(psutil.RLIMIT_AS)[0] if hasattr(psutil, "RLIMIT_AS") else -1
    return limit - process.memory_info().vms if limit >= 0 else float("inf")


def reuse_freed_blocks() -> None:
    """Keep glibc from giving the tensors of each cycle back to the system, which must then clear new pages.

    It holds on to twice the size of the largest block that was ever freed (see `man mallopt`).
    """
    np.empty(16 << 20, np.uint8)


def words(path: pathlib.Path) -> list[str]:
    """The words of a file under `sys` or `proc`; none if this system lacks it."""
    return path.read_text().split() if path.exists() else []


def _free_in_cgroups(root: pathlib.Path) -> Iterator[int]:
    versions = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
    for line in words(root / "proc/self/cgroup"):
        controller, _, own = line.partition(":")[2].partition(":/")
        if controller not in versions:
            continue
        path, (limit_file, used) = pathlib.PurePosixPath(own), versions[controller]
        for part in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controller / part
            limit, statistics = "".join(words(folder / limit_file)), words(folder / "memory.stat")
            if limit.isdigit():  # Cached files do not count as used, since they give way.
                yield int(limit) - (int(statistics[statistics.index(used) + 1]) if used in statistics else 0)
