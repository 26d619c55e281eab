"""Starts a fresh child, which runs it as `bootstrap.py manage.py run_bgtasks ...`.

It runs the project's own entry point, so the child gets whatever set-up a command gets. That
set-up may have to come before Django is imported, so this imports only the standard library.
"""

import json
import os
import runpy
import sys

# Marks a process as a child, and tells it how to reach its supervisor.
VARIABLE = "BGTASKS_CHILD"


def main() -> None:
    given = json.loads(os.environ[VARIABLE])
    sys.path[:] = given["path"]
    del sys.argv[0]
    try:
        if given["is_module"]:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        if not given["reload"]:
            raise
        from django_bgtasks.worker.supervisor.child import await_fix

        await_fix(error)


if __name__ == "__main__":
    main()
