"""Questions about a model, answered from the whole trace."""
