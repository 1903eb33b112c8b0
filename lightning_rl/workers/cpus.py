"""Which CPUs, how many threads and what niceness the learner and the collectors get."""

import dataclasses
import math
import os
import pathlib
from collections.abc import Sequence
from typing import Any

import torch

from lightning_rl.core.memory import words
from lightning_rl.core.names import Storable
from lightning_rl.errors import ConfigError, check_int


@dataclasses.dataclass(frozen=True)
class Role(Storable):
    """What the learner, or each collector, may use. Whatever is unset is worked out at the start.

    Args:
        cpus: The CPUs to run on, divided among the ranks of a machine.
        threads: Torch threads for each process.
        blas_threads: BLAS threads for each process; by default as many as `threads`.
        nice: The niceness, from -20 to 19. Lowering it needs privileges.
    """

    cpus: list[int] | None = None
    threads: int | None = None
    blas_threads: int | None = None
    nice: int | None = None

    def __str__(self) -> str:
        cpus = "any CPU" if self.cpus is None else f"CPUs {','.join(map(str, self.cpus))}"
        nice = "" if self.nice is None else f", niceness {self.nice}"
        return f"{cpus}, {self.threads} torch and {self.blas_threads} BLAS threads{nice}"


@dataclasses.dataclass(frozen=True)
class Roles(Storable):
    """How CPUs are divided between learning and collecting.

    Args:
        learner: The process that trains.
        collector: Each worker process.
    """

    learner: Role = Role()
    collector: Role = Role()

    @classmethod
    def of(cls, given: Any) -> "Roles":
        """`Roles`, or the same as nested mappings."""
        if isinstance(given, Roles):
            return given
        try:
            return cls(**{name: r if isinstance(r, Role) else Role(**r) for name, r in given.items()})
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"roles takes a learner and a collector, each a Role: {error}.") from error


@dataclasses.dataclass(frozen=True)
class Machine:
    """The CPUs as one rank finds them.

    Attributes:
        allowed: The process's affinity mask, or all CPUs where the OS has none.
        near: Those of them on the NUMA node of the rank's GPU, or all of them.
        quota: How many CPUs' worth of time the cgroup grants.
        can_pin: Whether the OS has an affinity call.
        most_threads: The user's limit for torch, from `OMP_NUM_THREADS` and its like.
        most_blas_threads: Likewise for NumPy's BLAS.
    """

    allowed: tuple[int, ...]
    near: tuple[int, ...]
    quota: float
    can_pin: bool
    most_threads: float = math.inf
    most_blas_threads: float = math.inf

    @classmethod
    def inspect(cls, device: torch.device, root: pathlib.Path = pathlib.Path("/")) -> "Machine":
        """Look at this machine. `root` is where its `sys` and `proc` are mounted."""
        can_pin = hasattr(os, "sched_setaffinity")
        allowed = tuple(sorted(os.sched_getaffinity(0)) if can_pin else range(os.cpu_count() or 1))
        near: tuple[int, ...] = ()
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
            near = tuple(cpu for cpu in cpus_near(address, root) if cpu in allowed)
        threads = _thread_limit("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS")
        blas = _thread_limit("OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
        return cls(allowed, near or allowed, cgroup_quota(root), can_pin, threads, blas)


def cpus_near(pci_address: str, root: pathlib.Path) -> list[int]:
    """The CPUs on the NUMA node of a PCI device; none if the OS does not say."""
    listed = words(root / "sys/bus/pci/devices" / pci_address / "local_cpulist")
    spans = [span.split("-") for word in listed for span in word.split(",")]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def cgroup_quota(root: pathlib.Path) -> float:
    """The tightest CPU quota on this process, under cgroups of either version."""
    base = root / "sys/fs/cgroup"
    own = [word[4:] for word in words(root / "proc/self/cgroup") if word.startswith("0::/")]
    path = pathlib.PurePosixPath(*own)
    limits = [words(base / folder / "cpu.max") for folder in (path, *path.parents)]
    limits.append(words(base / "cpu/cpu.cfs_quota_us") + words(base / "cpu/cpu.cfs_period_us"))
    quotas = [int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()]
    return min(quotas, default=math.inf)


def _thread_limit(*variables: str) -> float:
    """The lowest count in these environment variables. OpenMP's may go on with those of nested levels."""
    counts = (os.environ.get(variable, "").partition(",")[0].strip() for variable in variables)
    return min((int(count) for count in counts if count.isdecimal() and int(count)), default=math.inf)


def plan(
    wanted: Roles, machines: Sequence[Machine], rank: int, workers: int, *, asynchronous: bool, small: bool
) -> Roles:
    """Fill in what `wanted` leaves unset, so that no CPU is asked for twice at once.

    Args:
        wanted: The user's requests.
        machines: What each rank on this host finds.
        rank: This rank's place among them.
        workers: The number of collector processes of a rank.
        asynchronous: Whether they run while the learner does. If not, both may use every CPU.
        small: Whether the networks are too small to gain from a second thread.
    """
    machine = machines[rank]
    # A launcher such as SLURM may have given each rank its own CPUs already.
    sharing = [other for other, theirs in enumerate(machines) if theirs.near == machine.near]
    share = _part(machine.near, sharing.index(rank), len(sharing))
    budget = max(int(min(len(share), machine.quota / len(machines))), 1)
    requests = {}
    for name in ("learner", "collector"):
        role = getattr(wanted, name)
        _check(name, role, machine)
        requests[name] = role.cpus and _part(role.cpus, rank, len(machines))
    learner, collector = requests["learner"], requests["collector"]
    if asynchronous:
        spare = [cpu for cpu in share if cpu not in (learner or collector or ())] or share
        collector = collector or (spare if learner else share[-min(workers, len(share) - 1) :])
        learner = learner or [cpu for cpu in share if cpu not in collector] or share
        budget = max(budget - workers, 1)

    def resolve(role: Role, cpus: list[int] | None, threads: int) -> Role:
        cpus = cpus or share
        threads = role.threads or int(min(threads, len(cpus), machine.most_threads))
        blas = role.blas_threads or int(min(threads, machine.most_blas_threads))
        pinned = machine.can_pin and tuple(cpus) != machine.allowed
        return Role(cpus if pinned else None, threads, blas, role.nice)

    learner_threads = 1 if small else budget
    return Roles(resolve(wanted.learner, learner, learner_threads), resolve(wanted.collector, collector, 1))


def _part(cpus: Sequence[int], index: int, parts: int) -> list[int]:
    low, high = (len(cpus) * edge // parts for edge in (index, index + 1))
    return list(cpus[low : max(high, low + 1)])


def _check(name: str, role: Role, machine: Machine) -> None:
    for cpu in role.cpus or ():
        if cpu not in machine.allowed:
            raise ConfigError(
                f"roles.{name}.cpus: CPU {cpu} is not among those that this process may use "
                f"({','.join(map(str, machine.allowed))})."
            )
    usable = len(role.cpus or machine.allowed)
    for field in ("threads", "blas_threads"):
        threads = getattr(role, field)
        if threads is not None and check_int(f"roles.{name}.{field}", threads) > usable:
            raise ConfigError(f"roles.{name}.{field} is {threads}, but the {name} has {usable} CPUs.")
    if role.nice is not None and not -20 <= role.nice <= 19:
        raise ConfigError(f"roles.{name}.nice must be from -20 to 19, got {role.nice}.")
