"""What keeps a task from running: an equal task, a limit, or the tasks that it depends on."""
