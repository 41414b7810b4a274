"""Immutable values: requests, entries, targets, client profiles and the outcomes of lookups."""
