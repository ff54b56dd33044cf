"""How many examples a property gets."""

import os

from hypothesis import HealthCheck, settings


def examples(quick, **options):
    asked = int(os.environ.get("TORCHDAG_EXAMPLES", 0))
    return settings(
        max_examples=asked or quick,
        derandomize=not asked,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        **options,
    )
