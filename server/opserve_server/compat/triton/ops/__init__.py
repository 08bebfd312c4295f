"""The ops that run what a config.pbtxt describes, in the worker process."""
