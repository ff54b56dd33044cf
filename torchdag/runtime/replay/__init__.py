"""Replay: the tape, the players that run its calls, and the executors that decide their order."""
