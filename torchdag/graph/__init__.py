"""From a definition to a graph: small pure passes over a list of nodes. `graph.build_graph` lists them in order."""
