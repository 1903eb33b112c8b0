"""Language models as actors, and prompts as envs. Nothing outside this folder depends on it."""
