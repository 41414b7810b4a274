"""The compile service: the process that owns the workers, and how others talk to it."""
