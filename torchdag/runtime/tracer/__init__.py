"""The tracer: from plain torch code to a body of operations, each of which has a written backward."""
