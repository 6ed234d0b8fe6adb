"""A bridge to NVIDIA's tile compiler: our IR, before any layout work, as CUDA Tile IR bytecode for `tileiras`."""
