"""What a child process finds when it imports `triton`: `alias_triton` puts this folder on PYTHONPATH."""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("tilewright") is None:  # the parent had it on a path of its own
    sys.path.append(str(Path(__file__).parents[3]))

del sys.modules[__name__]
importlib.import_module("tilewright.compat").alias_triton()
importlib.import_module(__name__)  # which now gives the alias, and leaves it in this module's place
