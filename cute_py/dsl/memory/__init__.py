"""The engines of the tensors in a kernel: in global memory, shared memory and registers.

An operation on a whole tensor is recorded once, as an unrolled loop over its indices (`elements`).
Arithmetic works on `registers`. A load or a store (`global_shared`) takes the widest vector that
the layout, the alignment and the bounds are known to allow (`vectorize`).
"""
