"""Which layers are quantized, and to which format."""
