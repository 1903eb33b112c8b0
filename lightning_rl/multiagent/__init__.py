"""Several agents in one env: PettingZoo's envs, roles, fixed players and self-play."""
