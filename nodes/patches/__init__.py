"""Everything that changes ComfyUI's behaviour. `nodes/patch_switches.py` lists the patches and switches them."""
