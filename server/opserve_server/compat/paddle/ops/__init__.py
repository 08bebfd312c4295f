"""Maps Paddle Serving's op names to opserve's."""
