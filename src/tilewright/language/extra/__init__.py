"""`tl.extra`: the maths library under the three names that kernels import it by, and what is special to one vendor."""

from tilewright.language.extra import cuda, hip, libdevice

__all__ = ["cuda", "hip", "libdevice"]
