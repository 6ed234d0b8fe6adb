"""Mathematical functions written in the tile language, on top of the IR's few primitives, so every target has them.

A routine is plain Python over tiles, run while a kernel compiles; the few that loop or branch are tile functions.
Each takes f32 or f64 tiles of one type and shape: `signatures.export` checks, converts and broadcasts for it.
One body serves both widths, with constants and polynomials picked by type while compiling. Routines compute every
case and select among the results, so a case that is not selected may hold any garbage. Where a sum or a product must
not fuse with its neighbour, because its rounding error is recovered afterwards, it is spelled `add_rn` or `mul_rn`.
"""
