"""Everything that changes ComfyUI's behaviour. `host/patch_switches.py` lists the patches and switches them."""
