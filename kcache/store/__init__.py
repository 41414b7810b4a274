"""Entry files, their index, and what keeps both in order."""
