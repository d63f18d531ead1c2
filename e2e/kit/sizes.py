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

# The cluster's tests count in MiB, as annotations do.
CONTEXT_MIB = CONTEXT // MIB
# What the shim sets aside for a context before it knows its size.
CONTEXT_ROOM_MIB = 640
SLICE_MIB = 256
# What each card of e2e/cluster/boot/cards.sh has for pods: whole slices of what the driver leaves.
WHOLE_CARD = (8192 - 300) // SLICE_MIB
CARD_MIB = WHOLE_CARD * SLICE_MIB
# The most that a context keeps for the streams of a swap, which has two for each of its threads.
SWAP_STREAMS = 14 * MIB


def mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"
