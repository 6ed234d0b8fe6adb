"""What the library's kernels share: array handling, PyTorch glue, the choice of tiles, and small tile functions."""
