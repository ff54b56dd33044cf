"""From a graph to results: program -> trace -> plan, run against a scope.

A program lists ops by what they read and write, whatever the shapes. Recording it for given shapes yields a trace
of ATen calls. Passes improve the trace, the memory planner places its buffers, and the plan replays it.
"""
