"""The command line. It runs without ComfyUI."""
