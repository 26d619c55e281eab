"""The test settings, for a process whose wall clock is wrong."""

import datetime
import os
import time

from django.utils import timezone

from tests.settings import *  # noqa: F403

_error = float(os.environ["CLOCK_IS_AHEAD_BY"])
_true_time, _true_now = time.time, timezone.now
time.time = lambda: _true_time() + _error
timezone.now = lambda: _true_now() + datetime.timedelta(seconds=_error)
