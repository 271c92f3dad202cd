"""The logic that the adapters for agent frameworks share. It imports no framework."""
