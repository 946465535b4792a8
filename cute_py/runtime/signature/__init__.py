"""A call's signature: what its trace may depend on, as a cache key."""
