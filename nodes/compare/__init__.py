"""What the Compare node measures."""
