"""The trace: the ATen calls that ops make for given shapes, and how they are recorded, printed and verified."""
