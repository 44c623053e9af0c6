"""What the pack reads from ComfyUI and asks of it. Whatever changes ComfyUI's behaviour is in `patches`."""
