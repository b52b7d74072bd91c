"""What the model is called with."""
