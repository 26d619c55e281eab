"""Run by each Python that the tests start, as conftest.py puts this directory on PYTHONPATH.

There are about a thousand, and most live for a second. A third of that would go on searching the
modules that they import for garbage: again and again as they load, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
