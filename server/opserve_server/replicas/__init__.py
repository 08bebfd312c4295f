"""Workers on Ray. Ray Serve places, replaces and scales the replicas, and requests go to them directly.

In the server: `cluster` and `remote`. In a child of the server, which alone on its machine imports Ray: `driver` and
`depot`. On each node: `replica`, whose children run `child`.
"""
