"""The files that the pack writes: safetensors, their record and their checksums."""
