"""What claims tasks, runs them and records their outcomes, within one process."""
