"""From a graph to results: request -> ops -> trace -> passes -> plan -> replay, against a scope.

`engine.py` is the way in, and docs/architecture.md follows one net through all the stages.
"""
