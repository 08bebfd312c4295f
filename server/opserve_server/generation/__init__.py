"""Text generation: decode loops, the KV cache, search and sharding."""
