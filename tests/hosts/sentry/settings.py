import json
import os

import sentry_sdk

from tests.settings import *  # noqa: F403
from tests.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.hosts.sentry"]

sentry_sdk.init(**json.loads(os.environ["SENTRY_OPTIONS"]))
sentry_sdk.set_tag("region", "north")
