"""Facts, instructions and the driver of each kind of device."""
