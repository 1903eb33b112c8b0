"""What is wrong with an env's data, and where. Each layer that it passes adds what it knows of the place."""

import warnings
from collections.abc import Hashable

from lightning_rl.errors import ConfigError, RunError


class Fault(ConfigError, RunError):
    """Raised if the data is unusable, and otherwise passed on to `EnvWarnings`.

    Args:
        what: What the env gave, naming the key.
        advice: A sentence on what follows or what to do.
        topic: Of the warnings with one topic, only the first is shown.

    Attributes:
        env: The env's number within the batch that is being stepped, if one can be named.
        step: How many steps of the present chunk came before.
    """

    def __init__(self, what: str, advice: str = "", topic: Hashable = None) -> None:
        super().__init__(what, advice, topic)
        self.what, self.advice, self.topic = what, advice, topic
        self.env: int | None = None
        self.step, self.origin, self.place = 0, "The env", ""

    def at(self, env: int, step: int = 0) -> "Fault":
        """Add to the env's number and to the step."""
        self.env, self.step = (self.env or 0) + env, self.step + step
        return self

    def in_run(self, frames: int, first_env: int, num_envs: int) -> "Fault":
        """Name the place, given the run's frames before the chunk and this rank's envs."""
        frame = frames + self.step * num_envs + (self.env or 0) + 1
        which = "" if self.env is None else f" in env {first_env + self.env}"
        return self.placed(f"{which} at frame {frame:,}".strip())

    def placed(self, place: str, origin: str | None = None) -> "Fault":
        """Name the place in words."""
        self.place, self.origin = place, origin or self.origin
        return self

    def __str__(self) -> str:
        place = f", {self.place}" if self.place else ""
        return f"{self.origin} gave {self.what}{place}. {self.advice}".strip()


class InfoNames(Fault):
    """The names that `info` has had. They travel with warnings, since one env cannot tell what all lack."""

    def __init__(self, names: set[str]) -> None:
        super().__init__("info")
        self.names, self.args = names, (names,)


class EnvWarnings:
    """Warns of the faults that allow going on, once for each topic.

    Attributes:
        info_names: Those of all `InfoNames` so far.
    """

    def __init__(self) -> None:
        self._told: set[Hashable] = set()
        self.info_names: set[str] = set()

    def tell(self, warning: Fault) -> None:
        """Warn, unless this topic has come up before."""
        if isinstance(warning, InfoNames):
            self.info_names |= warning.names
        elif warning.topic not in self._told:
            self._told.add(warning.topic)
            warnings.warn(str(warning), stacklevel=1)
