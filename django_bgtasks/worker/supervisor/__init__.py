"""Runs the main process of `run_bgtasks`, which keeps children alive and does housekeeping."""
