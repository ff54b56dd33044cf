"""The requests behind a Net's calls. A solver, a Program and a module build theirs from the same parts."""
