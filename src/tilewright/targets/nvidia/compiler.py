"""Compiles a kernel for an NVIDIA GPU: the shared plan, then LLVM IR, PTX and a cubin."""

from __future__ import annotations

import contextlib
import dataclasses
import re

from tilewright import ir
from tilewright.errors import CompilationError, InternalError
from tilewright.gpu.emit.function import declare_params, run_programs, symbol_for
from tilewright.gpu.emit.locations import Locations
from tilewright.gpu.emit.threads import Threads
from tilewright.gpu.pipeline import Plan, Role
from tilewright.gpu.schedule.order import Order
from tilewright.gpu.target import GpuTarget
from tilewright.llvm import codegen
from tilewright.llvm.emitter import Emitter, Reg
from tilewright.targets.binary import Binary, Options
from tilewright.targets.nvidia import tma, wgmma  # noqa: F401  (they add their lowerings)
from tilewright.targets.nvidia.assembler import Assembled, assemble, guard_subtractions
from tilewright.targets.nvidia.facts import architecture, target_named
from tilewright.targets.nvidia.hopper import TENSOR_MAP_TYPE, Hopper
from tilewright.targets.nvidia.instructions import Nvidia
from tilewright.targets.nvidia.ptx import CONVERGENT
from tilewright.targets.nvidia.tcgen05 import Blackwell
from tilewright.targets.nvidia.tensor_memory import TensorPlan, plan_with_tensor_memory

TRIPLE = "nvptx64-nvidia-cuda"
USUAL_PARAMETER_BYTES = 4096  # PTX 8.1 raised the limit to 32 KiB
TOLERATED_SPILL = 128  # bytes a thread


def compile(kernel: ir.Kernel, target: str, options: Options) -> Binary:
    binary, resident = _compile(kernel.clone(), target, options)
    serialised = any(remark.topic == "assembler" and "register" in remark.text for remark in binary.remarks)
    lacks_registers = serialised or (binary.spill_bytes or 0) > TOLERATED_SPILL
    if resident > 1 and lacks_registers:  # the estimate was too low
        return compile(kernel, target, dataclasses.replace(options, most_resident=resident - 1))
    return binary


def _compile(kernel: ir.Kernel, target: str, options: Options) -> tuple[Binary, int]:
    """Also gives the number of blocks that the registers were divided among."""
    facts = target_named(target)
    stages: dict[str, str] | None = {} if options.keep_stages else None
    asm = {"ttir": ir.to_text(kernel)}
    plan = plan_with_tensor_memory(kernel, facts, options, stages)
    name, kernel = symbol_for(kernel.name), plan.consumer.kernel
    asm["llir"], gpu = _write_module(plan, facts, options, name)
    asm["ptx"] = _to_ptx(asm["llir"], gpu, options, name, kernel)
    asm |= {f"stage:{stage}": text for stage, text in (stages or {}).items()}
    assembled = assemble(asm["ptx"], architecture(target), kernel.span) if options.assemble else Assembled()
    _check_report(assembled, plan)
    binary = Binary(
        target,
        name,
        assembled.cubin,
        asm,
        threads=plan.warps * facts.lanes,
        shared_bytes=plan.shared_bytes,
        registers=assembled.registers,
        spill_bytes=assembled.spill_bytes,
        tensor_maps=tuple(gpu.maps) if isinstance(gpu, Hopper) else (),
        resident_blocks=plan.launched_blocks,
        paired=plan.is_paired,
        spare_shared_bytes=plan.spare_shared_bytes,
        remarks=tuple(dict.fromkeys(kernel.remarks)),
    )
    return binary, plan.resident_blocks


def _write_module(plan: Plan, target: GpuTarget, options: Options, name: str) -> tuple[str, Nvidia]:
    out, kernel, fuse = Emitter(), plan.consumer.kernel, options.enable_fp_fusion
    if isinstance(plan, TensorPlan):
        gpu: Nvidia = Blackwell(out, target, fuse, plan)
    else:
        gpu = Hopper(out, target, fuse, plan) if target.roles else Nvidia(out, target, fuse)
    locations = Locations(name, kernel.span, enabled=not options.extern_libs)
    declared, params = declare_params(gpu, kernel, "ptr addrspace(1)")
    grid = [Reg(out, "i32", f"%grid{axis}") for axis in range(3)] if plan.order is Order.PERSISTENT else []

    def run(role: Role, thread: Reg, barrier_number: int) -> None:
        threads = Threads(gpu, locations, role, params, thread)
        threads.barrier_number = barrier_number
        with gpu.around_role(threads) if isinstance(gpu, Blackwell) else contextlib.nullcontext():
            run_programs(threads, plan, grid)

    if isinstance(gpu, Hopper) and plan.producer:
        declared += [f"{TENSOR_MAP_TYPE} {reg.ref}" for reg in gpu.maps.values()]
        gpu.run_roles(run)
    else:
        run(plan.consumer, gpu.thread_id(), 0)
    declared += map(str, grid)
    if 8 * len(declared) + 128 * (len(gpu.maps) if isinstance(gpu, Hopper) else 0) > USUAL_PARAMETER_BYTES:
        gpu.needs_ptx(81)
    limits = f'"nvvm.maxntid"="{plan.warps * target.lanes}"'
    if plan.resident_blocks:
        limits += f' "nvvm.minctasm"="{plan.resident_blocks}"'
    elif options.maxnreg:
        limits = f'"nvvm.reqntid"="{plan.warps * target.lanes}" "nvvm.maxnreg"="{options.maxnreg}"'
    if plan.is_paired:
        limits += ' "nvvm.cluster_dim"="2,1,1"'
    lines = [
        f'target triple = "{TRIPLE}"',
        *out.header,
        f"define ptx_kernel void @{name}({', '.join(declared)}) #0{locations.function} {{",
        out.body(),
        "ret void\n}",
        f"attributes #0 = {{ convergent nounwind {limits} }}",
        f"attributes {CONVERGENT} = {{ convergent nounwind }}",
        locations.text(),
    ]
    return "\n".join(lines), gpu


def _to_ptx(text: str, gpu: Nvidia, options: Options, name: str, kernel: ir.Kernel) -> str:
    machine = codegen.target_machine(TRIPLE, architecture(gpu.target.name), f"+ptx{gpu.ptx_version}")
    module = codegen.parse(text, machine)
    calls = [op for op in kernel.walk() if isinstance(op, ir.ExternCall)]
    if calls:
        codegen.link_libraries(module, machine, [path for _, path in options.extern_libs], name)
        missing = {function.name for function in module.functions if function.is_declaration}
        for call in calls:
            if call.symbol in missing:
                raise CompilationError(f"no library in extern_libs defines {call.symbol!r}", call.span)
    return guard_subtractions(str(machine.emit_assembly(module)))


def _check_report(assembled: Assembled, plan: Plan) -> None:
    kernel, residency = plan.consumer.kernel, plan.residency
    for code, text in re.findall(r"\((C75\d\d)\) ([^\n]*)", assembled.log):
        kernel.remark(None, "assembler", f"{code}: {text}", declined=True)
    if assembled.spill_bytes:
        kernel.remark(None, "registers", f"{assembled.spill_bytes} bytes a thread are spilled", declined=True)
    traded = residency and residency.trades and "setmaxnreg" not in assembled.log
    if residency and traded and assembled.registers not in (None, residency.entry_registers):
        # The consumers would wait for ever for registers that the block was never given.
        raise InternalError(f"ptxas gave {assembled.registers} registers a thread, not {residency.entry_registers}")
