"""`python -m tilewright` is the `tilewright` command."""

import sys

from tilewright.cli import main

sys.exit(main())
