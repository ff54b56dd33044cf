"""Ops: what to compute, as a list of steps on named values. Ops do not depend on shapes."""
