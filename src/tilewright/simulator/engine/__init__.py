"""The part of the simulator that any SIMT instruction set can use: lanes, memory, ordering and scheduling."""
