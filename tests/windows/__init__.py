"""A smoke test of the worker on Windows, or under Wine by `make test-windows`."""
