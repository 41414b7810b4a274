"""Looking after a store: what `list`, `inspect`, `prune`, `verify` and `doctor` decide."""
