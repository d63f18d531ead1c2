"""The executor: the one process that has a context and the weights. The sidecar starts it.

Each model has a thread, whose `server` reads orders and batches from its `link`. `loading` makes the `served`
model. Each kind of call to it has a `route`, and the `batcher` chooses between two ways to answer a call.

- `eager` runs the model's own code, once. It reaches back to its `caller` for callbacks and random `draws`.
  After it, `state` finds what has changed, and the `journal` saves that.
- `batching` has recorded such a run and shown that nothing but its tensor operations mattered. The `runner`
  replays those for many calls at once, on the `card` and as `graphs` where it can.

Calls that keep being replayed are `steady`. Their callers get `slots`, which native code serves on the
same thread.
"""
