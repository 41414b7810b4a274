"""Adapters for the frameworks that compile for themselves: Triton, Inductor and JAX.

The import hook in `run/site/` calls `install` in an adapter's `patches.py` when the
program has imported one of the framework's modules. An adapter never imports its framework first.
"""
