"""Those who ask for kernels. Each turns its own calls into jobs."""
