"""Sizes in bytes, and what things cost on a simulated card."""

MIB = 1 << 20
GIB = 1 << 30

PAGE = 2 * MIB
CONTEXT = 518 * MIB
# The part of a context that shrinking gives back.
STACKS = 264 * MIB
# What a launch of `sim_big_frame` adds to a context.
BIG_FRAME = 792 * MIB

# A run's budget unless a test gives another. Cards are far larger, so only gpuslice can refuse.
BUDGET = 2 * GIB
