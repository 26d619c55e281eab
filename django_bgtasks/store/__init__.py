"""Reads and writes the queue's rows. Every change of a task's status is made here."""
