"""Triton-C, the language of the 2019 Triton paper.

    text ─ tokens ─ parser ─ tree ─ translation ─ the Python front end ─ predicated IR ─ predicates.lower ─ tile IR

The translation builds Python syntax trees, never text, whose leaves are the builtins of `semantics`. So the two
languages share their typing rules, their control flow and their errors.
"""

from tilewright.frontend.triton_c.translation import CFunction, Program, Translated, translate

__all__ = ["CFunction", "Program", "Translated", "translate"]
