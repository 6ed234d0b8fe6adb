"""What kernels know as AMD's extras."""

from tilewright.language.extra.hip import libdevice

__all__ = ["libdevice"]
