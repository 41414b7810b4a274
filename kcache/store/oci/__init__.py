"""Releases in a container registry, each as an image whose files are a store."""
