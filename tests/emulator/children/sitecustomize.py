"""With this folder and `tests` on PYTHONPATH, every Python process has the emulated device."""

import emulator  # noqa: F401
