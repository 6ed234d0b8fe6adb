"""What things cost on one SM. `schedule.cost` says how they add up, and scripts/fit_cost_model.py prints these."""

from __future__ import annotations

from typing import NamedTuple


class Costs(NamedTuple):
    """In cycles, unless a comment says otherwise. The defaults are an H200's."""

    # From a data sheet: each target has its own
    wgmma: float = 1 / 2048  # a multiply-add of 16 bits, by an asynchronous instruction
    mma: float = 1 / 1280  # and by a synchronous one
    shared_byte: float = 1 / 128

    # Instructions' worth
    access: float = 14.9
    shuffle: float = 2.14
    meeting_issue: float = 2.78
    set_up: float = 11.0  # of a program
    spilled_byte: float = 3.33  # in each iteration
    excess_register: float = 0.808  # the same for one that is only expected to spill, since the assembler often copes
    producer_issue: float = 2.14

    # Rates
    special_function: float = 3.75
    l2_byte: float = 1 / 264
    memory_byte: float = 1 / 13.0
    block_start: float = 112.0

    # Latencies
    dependent_instruction: float = 1.66  # of a warp that runs alone
    producer_instruction: float = 1.04
    stall: float = 681.0
    l2_stall: float = 187.0
    fetch: float = 814.0  # shared among the iterations that it runs ahead
    early_load: float = 427.0
    meeting: float = 29.5
    meeting_warp: float = 3.0  # more, for each warp
    shuffle_round: float = 112.0
    exchange: float = 32.9
    launch: float = 307.0  # of a block
    producer_launch: float = 203.0  # more, for its barriers and for filling its pipeline

    # Factors
    persistence: float = 0.231  # the share of those two that a persistent block pays for each program
    overlap: float = 0.477  # the share of the products' time that remains in the latency
    serialization: float = 1.85
    self_fetching: float = 1.04  # on asynchronous products without a producer: copies get in their way
    fresh_operands: float = 0.613  # the share of a dot's bytes that no other program has brought into L2
    last_wave: float = 0.51  # the share of a half-empty wave's slowness that is felt, since blocks drift apart
    sharpness: float = 2.04  # of the soft maximum

    # What the assembler will want: so many registers, and a share of those that the tiles take at their peak
    fixed_registers: float = 12.8
    registers_with_dots: float = 1.05
    registers_without_dots: float = 0.766
