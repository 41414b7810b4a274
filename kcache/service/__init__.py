"""The compile service: the background process that runs the workers and stores their results."""
