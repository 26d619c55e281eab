"""Defines the queue's signals. An error in a receiver is logged, and does not affect the task."""

from django.dispatch import Signal

# After the commit. The sender is `Task`; `task_ids` lists what was enqueued.
task_enqueued = Signal()

# On the task's own thread. The sender is the task function; `task` is what `current_task()` gives.
task_started = Signal()
# Also `result`.
task_succeeded = Signal()
# Also `error`, the exception, and `delay`, the seconds until the next attempt.
task_retrying = Signal()
# Also `error`.
task_failed = Signal()

# In each process that runs tasks, before its first and after its last. The sender is
# `WorkerProcess`, and there are no arguments.
worker_started = Signal()
worker_stopping = Signal()
