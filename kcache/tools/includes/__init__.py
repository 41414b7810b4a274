"""Which headers a compile looked for, and whether those lookups give the same answers today."""
