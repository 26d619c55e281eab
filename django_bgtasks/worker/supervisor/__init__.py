"""The process that `run_bgtasks` starts: it keeps children alive and does the housekeeping."""
