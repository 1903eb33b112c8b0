"""Judging a policy: by playing episodes, or by an estimate from a log."""
