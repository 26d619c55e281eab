"""Starts a project that runs on gevent. With FIXED set, it does as the worker's error says."""

import os
import sys

from gevent import monkey

if "FIXED" not in os.environ or "run_bgtasks" not in sys.argv:
    monkey.patch_all(thread="REAL_THREADS" not in os.environ)

if __name__ == "__main__":
    from django.core.management import execute_from_command_line

    execute_from_command_line(sys.argv)
