"""From a file or a loaded model to a model on the pack's layers, and back to a file."""
