"""What marks a folder as a cache, so that backups skip it."""

TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# This folder is a cache made by kcache.\n"
