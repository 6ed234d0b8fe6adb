"""The CPU back end: tiles become fused loops over machine vectors, and programs run on a pool of threads."""
