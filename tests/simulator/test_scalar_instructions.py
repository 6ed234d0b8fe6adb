"""Every scalar instruction gives the bits that a Hopper card gives, on a thousand inputs each."""

import pathlib

from hopper_card import on_both
from scalar_instructions import SIGNATURES, digest

RECORDED = dict(map(str.split, (pathlib.Path(__file__).parent / "scalar_digests.txt").read_text().splitlines()))


@on_both
def test_results_match_the_recorded_digests(execute):
    assert [opcode for opcode in SIGNATURES if digest(opcode, execute) != RECORDED[opcode]] == []
