"""Batching that is right by construction. It is imported only once a model has PyTorch.

`recording` notes the tensor operations of one real call. If nothing else came of that call, and its Python
saw nothing of its tensors but their shapes, then every call with the same shapes runs the same operations.
Those are its `program`. `replay` runs a program for many calls at once, each on its own slice of a new first
axis, so no call can see another's data, whatever the operations do with the axes that the model knows.
`padding` turns programs for rows of different lengths into one.
"""
