"""A policy in envs gives chunks."""
