"""Workers on Ray. Ray Serve places, replaces and scales the replicas, and requests go to them directly."""
