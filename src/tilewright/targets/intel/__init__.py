"""Intel GPUs, and other OpenCL devices that take SPIR-V. Experimental."""
