"""What `tilewright bench` runs: the kernel library beside PyTorch's vendor libraries. It needs PyTorch."""
