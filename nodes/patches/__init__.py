"""Everything that changes ComfyUI's behaviour. `registry` lists the patches and holds their switch."""
