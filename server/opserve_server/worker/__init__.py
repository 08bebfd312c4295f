"""The worker process, which builds and runs one version's pipeline."""
