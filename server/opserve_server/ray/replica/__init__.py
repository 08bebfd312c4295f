"""The Ray Serve replica, which starts workers on its node."""
