"""AMD's CDNA and RDNA GPUs. See docs/amd.md."""
