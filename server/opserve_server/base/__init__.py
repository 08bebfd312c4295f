"""What every process shares: configuration, storage, and the messages between server and worker."""
