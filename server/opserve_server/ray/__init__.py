"""Workers on Ray. Ray Serve nodes, replaces and scales the replicas, and requests go to them directly.

In the server: `cluster` and `remote`. In a child of the server, which alone on its machine imports Ray: `driver` and
`file_server`. On each node: `replica`, whose children run `child`.
"""
