"""Record the headers that a compile looked for, and check later that the answers are the same."""
