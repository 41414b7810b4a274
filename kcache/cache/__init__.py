"""Resolve jobs to entries, singly or in batches, and explain why a lookup missed."""
