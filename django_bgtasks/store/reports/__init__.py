"""Answers the questions of the admin, the API, the commands and the metrics, and writes nothing.

No query here gets slower as the task table grows. `scans` names the indexes that they read.
"""
