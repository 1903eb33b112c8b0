"""Telling a name that `info` never has from one that it has only now and then, such as a flag at a win."""

from collections.abc import Collection, Sequence

from lightning_rl.core.ranks import Ranks
from lightning_rl.envs.faults import Fault
from lightning_rl.errors import suggestion

#: The frames that a name may take to appear, at least; and if `info` has one like it.
_PATIENCE, _PATIENCE_IF_ALIKE = 10_000, 1_000
_MOST_LISTED = 20


def likely_meant(name: str, wanted: Collection[str], given: set[str]) -> str:
    """A sentence that offers the name in `given` of which this one may be a misspelling, or nothing."""
    return suggestion(name, _listed(given - {*wanted}))


def absent(name: str, wanted: Collection[str], given: set[str]) -> Fault:
    """The fault of a name that `info_keys`, `info_metrics` or the agent wants, and `info` has not had."""
    names = _listed(given)
    listed = ", ".join(names[:_MOST_LISTED] + (["..."] if names[_MOST_LISTED:] else [])) or "no keys"
    advice = (
        f"info_keys, info_metrics or an extension asks for it, but info has {listed}."
        f"{likely_meant(name, wanted, given)} If it is only rare, give it as 0 in the other steps."
    )
    return Fault(f"no info[{name!r}]", advice, ("info", name))


def _listed(names: set[str]) -> list[str]:
    # A vector env adds a mask, `_name`, for each.
    return sorted(name for name in names if not name.rpartition(".")[2].startswith("_"))


class AwaitedNames:
    """Stops a run in which no env of any rank gives a name that is wanted.

    Attributes:
        given: The names that this rank's envs have given. The caller keeps it up.
        waited: For each wanted name, the frames without it; None once it has come. Ranks agree on this.
    """

    def __init__(self, wanted: Sequence[str], total_frames: int, ranks: Ranks) -> None:
        self.given: set[str] = set()
        self.waited: dict[str, int | None] = dict.fromkeys(wanted, 0)
        self._ranks = ranks
        self._patience = min(max(_PATIENCE, total_frames // 10), total_frames)
        self._looked_at, self._alike = -1, set[str]()

    def advance(self, frames: int) -> None:
        """Count a cycle's frames. Every rank must call this."""
        for name, waited in self.waited.items():
            if waited is None:
                continue
            if self._looked_at != len(self.given):
                self._looked_at = len(self.given)
                self._alike = {own for own in self.waited if likely_meant(own, self.waited, self.given)}
            came, alike = map(any, self._ranks.exchange(int(name in self.given), int(name in self._alike)))
            self.waited[name] = None if came else waited + frames
            patience = min(self._patience, _PATIENCE_IF_ALIKE) if alike else self._patience
            if not came and waited + frames >= patience:
                raise absent(name, self.waited, self.given).placed(f"in {waited + frames:,} frames")
