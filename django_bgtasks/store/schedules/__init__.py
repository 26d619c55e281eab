"""Stores schedules and fires them.

`editing` saves people's changes, `declarations` stores the schedules that code declares, and
`ticks` fires those that are due. All three check and complete a row with `validation`.
"""
