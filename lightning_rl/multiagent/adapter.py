"""PettingZoo's envs, as the core's `Adapter`."""

import sys
from collections.abc import Mapping
from typing import Any

from lightning_rl.envs.adapted import Adapter, Reads
from lightning_rl.errors import ConfigError, require
from lightning_rl.multiagent.env import TeamEnv
from lightning_rl.multiagent.lineup import LineupConfig


class PettingZoo(Adapter):
    """It imports nothing: whoever has one of these envs, or has asked for an id, has imported the library."""

    arguments = ("agent_roles", "players", "opponent", "self_play")

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._lineup = LineupConfig(*map(given.get, self.arguments))

    @staticmethod
    def accepts(env: object) -> bool:
        library = sys.modules.get("pettingzoo")
        return library is not None and isinstance(env, (library.AECEnv, library.ParallelEnv))

    @staticmethod
    def registry() -> Mapping[str, Any]:
        library = sys.modules.get("pettingzoo")
        return {**library.aec_registry, **library.parallel_registry} if library else {}

    def make(self, entry: Any, kwargs: Mapping[str, Any]) -> object:
        library = require("pettingzoo", "pettingzoo", f"env: {entry.id}")
        try:
            return library.make(
                "parallel" if entry.id in library.parallel_registry else "aec", entry, **kwargs
            )
        except library.env_registry.exceptions.FailedToImport as error:
            raise ConfigError(f"env: {error.__cause__}. {error}") from error

    def adapt(self, env: object, action_mask: str | None, reads: Reads) -> TeamEnv:
        return TeamEnv(env, self._lineup, action_mask, reads)
