"""A project with the database instrumentations of OpenTelemetry, which prints its spans."""
