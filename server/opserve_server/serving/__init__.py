"""The server process: gRPC, the model manager, scheduling and the supervision of workers."""
