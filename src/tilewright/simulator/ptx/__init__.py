"""NVIDIA's PTX instruction set. Section names in comments are those of the PTX ISA manual."""
