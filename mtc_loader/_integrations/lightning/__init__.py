"""Lightning and Fabric: `adapter` serves the user's own prefetchers, and `run` the callback."""
