"""Frozen values: what is asked for, what was built, and the words for what happened."""
