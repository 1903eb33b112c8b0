"""What acts: in a collector, on the user's observations, and when it is copied."""
