"""The one way from a job to an entry, and why a lookup missed."""
