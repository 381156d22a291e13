"""What a backend provides, and how training steps run on its device."""
