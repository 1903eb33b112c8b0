"""Tracing a function of tensors, and running it as one compiled graph."""
