import json
from io import StringIO
from typing import NamedTuple

import pytest
from django.core.management import CommandError, call_command


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def bgtasks(db):
    """Runs `manage.py bgtasks ...` in this process."""

    def run(*words):
        out, err, code = StringIO(), StringIO(), 0
        try:
            call_command("bgtasks", *map(str, words), stdout=out, stderr=err)
        except CommandError as error:
            code = error.returncode
            err.write(str(error))
        return Run(code, out.getvalue(), err.getvalue())

    return run
