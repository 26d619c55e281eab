"""Every change of a task's status, each written once."""
