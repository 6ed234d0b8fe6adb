"""A differential fuzzer: random kernels must give the same bits on every target as in the interpreter.

Every number in a kernel is whole, and the generator keeps a bound on each tile's magnitude, so that floats never
round and sums may be taken in any order. Run it with `python tests/run_fuzzer.py --help`.
"""
