"""LangGraph's checkpoints, on the core's agent state."""
