"""Adapters for the frameworks that compile for themselves: Triton, Inductor and JAX.

`run/site/sitecustomize.py` calls an adapter's `install` when the program has imported one of the
framework's modules. An adapter never imports its framework first.
"""
