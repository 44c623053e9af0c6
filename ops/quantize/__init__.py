"""A dense weight to the tensors of a stored layer."""
