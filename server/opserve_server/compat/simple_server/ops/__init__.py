"""The op that runs handlers of a user's own in a worker, and the objects that it hands them."""
