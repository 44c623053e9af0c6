"""What Inspect finds out about a loaded model."""
