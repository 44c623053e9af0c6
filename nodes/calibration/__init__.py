"""Record what the layers of a loaded model see."""
