"""Turns a tile function and a description of its arguments into IR."""

from tilewright.frontend.kernel import build_kernel
from tilewright.frontend.parameters import DescriptorParameter, Parameter
from tilewright.language.constants import Specialized
from tilewright.language.context import Settings, Target

__all__ = ["DescriptorParameter", "Parameter", "Settings", "Specialized", "Target", "build_kernel"]
