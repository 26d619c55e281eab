"""Holds what the admin, the REST API and the command line share."""
