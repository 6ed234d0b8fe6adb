"""How the blocks that share a program pass scalars to one another, through distributed shared memory.

A barrier across the cluster would also wait for each block's stores to global memory. `st.async` does not: it counts
its bytes on an mbarrier of the receiver. A block stays until its own mailboxes are full, so none is written too late.
"""

from __future__ import annotations

from tilewright.gpu.emit.threads import Threads, lowers
from tilewright.gpu.emit.words import from_words, to_words, word_types
from tilewright.gpu.ir.ops import AllGather, AwaitCluster, ClusterRank, JoinCluster
from tilewright.gpu.ir.storage import MAILBOX_CELL
from tilewright.llvm.emitter import Reg
from tilewright.targets.nvidia.hopper import Hopper, hopper_of
from tilewright.targets.nvidia.ptx import asm, operands


def _rank(t: Threads) -> Reg:
    return t.out.intrinsic("i32", "nvvm.read.ptx.sreg.cluster.ctarank")


@lowers(ClusterRank, table=Hopper.lowerings)
def _cluster_rank(t: Threads, op: ClusterRank) -> None:
    t.tiles[op.result] = {0: _rank(t)}


@lowers(JoinCluster, table=Hopper.lowerings)
def _join(t: Threads, op: JoinCluster) -> None:
    with t.out.when(t.owns(t.scalar_layout)):
        for mailbox in op.mailboxes:
            asm(t.out, "mbarrier.init.shared::cta.b64 [$0], 1;", t.address(mailbox))
            asm(t.out, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {mailbox.expected};", t.address(mailbox))
        asm(t.out, "fence.mbarrier_init.release.cluster;")
    asm(t.out, "barrier.cluster.arrive.relaxed;")


@lowers(AwaitCluster, table=Hopper.lowerings)
def _await(t: Threads, op: AwaitCluster) -> None:
    asm(t.out, "barrier.cluster.wait;")


@lowers(AllGather, table=Hopper.lowerings)
def _all_gather(t: Threads, op: AllGather) -> None:
    """Each of the first threads writes to the block of its own number."""
    out, gpu, barrier, layout = t.out, hopper_of(t), t.address(op.mailbox), t.layout(op.result)
    rows = [MAILBOX_CELL * (1 + at * op.ranks) for at in range(len(op.values))]
    gpu.needs_ptx(81)
    with out.when(out.icmp("ult", t.thread, op.ranks)):
        (theirs,) = asm(out, "mapa.shared::cluster.u32 $0, $1, $2;", barrier, t.thread, results=["i32"], pure=True)
        for value, row in zip(op.values, rows, strict=True):
            words = [out.resize(word, 32) for word in to_words(out, [t.scalar(value)])]
            type, data = (".v2.b32", operands(2, 2)) if len(words) > 1 else (".b32", "$2")
            text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{type} [$0+{row}], {data}, [$1];"
            asm(out, text, theirs + _rank(t) * MAILBOX_CELL, theirs, *words)
    gpu.await_phase(barrier, out.i32(0), ".acquire.cluster")
    own = barrier + t.coordinate(layout, 0) * MAILBOX_CELL
    for result, row in zip(op.results, rows, strict=True):
        types = word_types(result.element.size)
        cells = {at: gpu.load_shared(own, row + at * MAILBOX_CELL, types) for at in layout.registers}
        t.tiles[result] = {at: from_words(out, words, t.type(result))[0] for at, words in cells.items()}
