"""From tile IR to a plan that can be written out thread by thread: schedule, then lay out, then place in memory."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

from tilewright import ir
from tilewright.analysis.runs import Runs, analyse_runs
from tilewright.errors import OutOfResources
from tilewright.gpu import resources
from tilewright.gpu.allocate import align, allocate, place_in_turn
from tilewright.gpu.assign import Layouts, assign_layouts
from tilewright.gpu.barriers import insert_barriers, relax_accumulations
from tilewright.gpu.dots import legalise_dots, place_operands
from tilewright.gpu.ops import TILE_ALIGNMENT, Channel, CopyIn
from tilewright.gpu.schedule import roles
from tilewright.gpu.schedule.loads import Loads
from tilewright.gpu.schedule.order import Order, choose_order
from tilewright.gpu.schedule.prefetch import prefetch_loops
from tilewright.gpu.schedule.rotation import rotate_loops
from tilewright.gpu.schedule.stores import store_by_engine
from tilewright.gpu.schedule.streaming import stream_long_tiles
from tilewright.gpu.schedule.waits import place_waits
from tilewright.gpu.scratch import Scratch, plan_scratch
from tilewright.gpu.target import GpuTarget
from tilewright.passes import run_pass
from tilewright.passes.boxes import recover_boxes
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.hoist import hoist_invariants
from tilewright.passes.simplify import simplify
from tilewright.targets.binary import Options

BARRIER_BYTES = 1024  # kept for the channels' barriers


@dataclasses.dataclass
class Role:
    """What one group of warps runs."""

    kernel: ir.Kernel
    warps: int
    runs: Runs
    layouts: Layouts
    scratch: dict[ir.Op, Scratch] = dataclasses.field(default_factory=dict)

    @property
    def is_scalar(self) -> bool:
        """Could one thread do it all?"""
        return not any(
            (isinstance(op, CopyIn) and not op.engine) or any(result.shape for result in op.results)
            for op in self.kernel.walk()
        )


@dataclasses.dataclass
class Plan:
    consumer: Role
    shared_bytes: int
    resident_blocks: int = 0  # registers are limited so that this many fit on a multiprocessor
    producer: Role | None = None
    channels: list[Channel] = dataclasses.field(default_factory=list)
    order: Order = Order.GRID
    residency: resources.Residency | None = None

    @property
    def warps(self) -> int:
        return self.consumer.warps + (self.producer.warps if self.producer else 0)


def plan_kernel(kernel: ir.Kernel, target: GpuTarget, options: Options, stages: dict[str, str] | None = None) -> Plan:
    """`stages` receives the IR's text after each stage."""
    return _Planner(target, options, stages).plan(kernel)


class _Planner:
    def __init__(self, target: GpuTarget, options: Options, stages: dict[str, str] | None) -> None:
        self.target, self.options, self.stages = target, options, stages
        self.resident = 0
        self.limit = min(target.shared_bytes, options.shared_limit or target.shared_bytes)

    def run(self, name: str, kernel: ir.Kernel, *steps: Callable[[ir.Kernel], object]) -> None:
        for step in steps:
            run_pass(step, kernel)
        if self.stages is not None:
            self.stages[name] = ir.to_text(kernel)

    def plan(self, kernel: ir.Kernel) -> Plan:
        target = self.target
        self.run("boxes", kernel, recover_boxes, relax_accumulations)
        warps = min(self.options.num_warps, target.max_threads // target.lanes)
        has_dots = any(isinstance(op, ir.Dot) for op in kernel.walk())
        if has_dots:
            warps = resources.warps_for_dots(kernel, target, warps)
            legalise_dots(kernel, target, warps)
        elif resources.largest_tile(kernel) > resources.LARGEST_HELD_TILE:
            warps = int(os.environ.get("X_WARPS", target.max_threads // target.lanes))
            if stream_long_tiles(kernel, warps * target.lanes * int(os.environ.get("X_CHUNK", 8))):
                self.run("streamed", kernel, simplify, hoist_invariants, remove_dead_code)
                self.resident = int(os.environ.get("X_RES", 2))
        else:
            warps = resources.warps_for_tiles(kernel, target, warps)
        if warps != self.options.num_warps:
            kernel.remark(None, "warps", f"{warps} warps compute, not {self.options.num_warps}: that suits the tiles")
        if (
            has_dots
            and target.roles
            and warps <= 16
            and (plan := self.with_roles(kernel.clone(), max(warps, 4), kernel))
        ):
            return plan
        # Stages are a hint, and so is the room for conversions: both give way before the kernel is refused.
        attempts = [(stages, 32 << 10) for stages in range(max(self.options.num_stages, 1) if has_dots else 1, 0, -1)]
        for stages, room in [*attempts, (1, 4 << 10)]:
            plan = self.without_roles(kernel.clone(), warps, stages, room)
            if plan.shared_bytes <= self.limit:
                return plan
        raise OutOfResources(plan.shared_bytes, self.limit, "shared memory", kernel.span)

    def lay_out(self, kernel: ir.Kernel, warps: int) -> Role:
        layouts = assign_layouts(kernel, analyse_runs(kernel), self.target.lanes, warps)
        return Role(kernel, warps, analyse_runs(kernel), layouts)

    def finish(self, name: str, role: Role, repeats: bool) -> None:
        run_pass(lambda kernel: insert_barriers(kernel, role.layouts, role.scratch, repeats), role.kernel)
        if self.stages is not None:
            self.stages[name] = ir.to_text(role.kernel, lambda value: str(role.layouts.get(value, "")))

    def without_roles(self, kernel: ir.Kernel, warps: int, stages: int, room: int) -> Plan:
        target, threads = self.target, warps * self.target.lanes
        if any(isinstance(op, ir.Dot) for op in kernel.walk()):
            prefetch_loops(Loads(kernel), target, threads, stages)
            self.run("prefetched", kernel, simplify, remove_dead_code)
            place_operands(kernel, target, warps)
            self.run("scheduled", kernel, remove_dead_code, lambda kernel: place_waits(kernel.body))
        role = self.lay_out(kernel, warps)
        role.scratch = plan_scratch(kernel, role.layouts, threads, room)
        shared_bytes = allocate(kernel, role.scratch, 0)
        self.finish("placed", role, repeats=False)
        return Plan(role, shared_bytes, self.resident)

    def with_roles(self, kernel: ir.Kernel, warps: int, original: ir.Kernel) -> Plan | None:
        target, threads, loads = self.target, warps * self.target.lanes, Loads(kernel)
        transfers = roles.plan_transfers(loads)
        if not transfers:
            original.remarks = kernel.remarks
            return None
        order, channels = choose_order(loads), list(dict.fromkeys(transfer.channel for transfer in transfers))
        fetcher = roles.make_producer(kernel, transfers)
        self.run("producer", fetcher, simplify, hoist_invariants, remove_dead_code)
        roles.make_consumer(loads, transfers)
        place_operands(kernel, target, warps)
        self.run("consumer", kernel, remove_dead_code, lambda kernel: roles.bracket_slots(kernel.body))
        spare = resources.share_registers(target, warps, 1, 24).consumer_registers - resources.OVERHEAD_REGISTERS
        rotate_loops(kernel, threads, spare)
        self.run("scheduled", kernel, lambda kernel: place_waits(kernel.body))

        producer, consumer = self.lay_out(fetcher, resources.PRODUCER_WARPS), self.lay_out(kernel, warps)
        staging, useful_slots = store_by_engine(kernel, consumer.runs, consumer.layouts, warps)
        remove_dead_code(kernel)
        end = 0
        for role in (consumer, producer):
            role.scratch = plan_scratch(role.kernel, role.layouts, role.warps * target.lanes, 16 << 10)
            end = allocate(role.kernel, role.scratch, end)
        end = align(end, TILE_ALIGNMENT)

        needed, stages = resources.peak_registers(kernel, consumer.layouts), max(self.options.num_stages, 2)
        fetching = 24 if producer.is_scalar and needed > 200 else 40 if producer.is_scalar else 64
        for blocks in (3, 2, 1):
            residency = resources.share_registers(target, warps, blocks, fetching)
            room = (self.limit + resources.RESERVED_SHARED) // blocks - resources.RESERVED_SHARED - BARRIER_BYTES - end
            if resources.size_rings(channels, staging, useful_slots, stages, room):
                deep_enough = all(channel.depth >= stages for channel in channels if channel.in_loop)
                if blocks == 1 or (deep_enough and needed <= residency.consumer_registers):
                    break
        else:
            original.remark(None, "schedule", "no producer: its rings would not fit in shared memory", declined=True)
            return None
        end = place_in_turn([*channels, staging], end)
        for channel in channels:
            channel.barriers, end = end, end + 16 * channel.depth
        for name, role in (("placed producer", producer), ("placed", consumer)):
            self.finish(name, role, repeats=order is Order.PERSISTENT)
        rings = ", ".join(f"{channel.depth} x {channel.slot_bytes} bytes" for channel in channels)
        kernel.remark(None, "schedule", f"a producer feeds {warps} warps through rings of {rings}")
        kernel.remark(None, "schedule", f"{order.value}; up to {residency.blocks} on a multiprocessor")
        return Plan(consumer, end, residency.blocks, producer, channels, order, residency)
