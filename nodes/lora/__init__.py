"""LoRAs beside packed weights."""
