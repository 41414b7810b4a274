"""The logic of the commands that query and maintain a store. `cli/` prints the results."""
