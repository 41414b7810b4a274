"""Entries from and for other machines: bundles, remotes and clusters."""
