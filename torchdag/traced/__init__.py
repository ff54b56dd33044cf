"""Plain torch code as nets and layers: `scan`, `from_torch` and `Builder.apply`."""
