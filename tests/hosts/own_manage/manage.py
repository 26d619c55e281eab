"""Starts a project that sets itself up before Django does, and takes a flag of its own."""

import sys

from tests.ledger import record

if __name__ == "__main__":
    record("set up")
    if "--blue" in sys.argv:
        sys.argv.remove("--blue")
        sys.colour = "blue"

    from django.core.management import execute_from_command_line

    execute_from_command_line(sys.argv)
    record("finished")
