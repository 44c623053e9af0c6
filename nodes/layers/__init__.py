"""The modules that hold packed weights inside a ComfyUI model."""
