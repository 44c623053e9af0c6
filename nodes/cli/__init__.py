"""The command line. It imports nothing from ComfyUI."""
