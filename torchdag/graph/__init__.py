"""From a definition to a graph: small pure passes over a list of nodes. `build.py` lists them in order."""
