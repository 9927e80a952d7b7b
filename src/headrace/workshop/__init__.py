"""Tools that stand beside the engine."""
