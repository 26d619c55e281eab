"""Handles what keeps a call from running: a duplicate, a limit, or a task that it depends on."""
