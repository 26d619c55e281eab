"""A project that uses only what 0.1 documented, so that either version can run it."""
