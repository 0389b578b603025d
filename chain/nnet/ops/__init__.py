"""The operations of a plan and of the update. Each binds, once, to CPU code or to a kernel in ../kernels."""
