"""Statistics of a layer's inputs: recording, storing and using them."""
