"""Fusion: calls become expressions, those of one shape form groups, and each group becomes one kernel call."""
