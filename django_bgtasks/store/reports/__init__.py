"""Read-only queries for the admin, the API and the metrics, each at a bounded cost."""
