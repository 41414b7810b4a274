"""The store: entry files, their index, usage logs, pins, eviction, bundles and remotes."""
