"""Another name for `tl.extra.libdevice`, which works on every target."""

from tilewright.language.extra.libdevice import *  # noqa: F403
