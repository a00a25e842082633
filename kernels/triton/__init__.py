"""The GPU back end. Under TRITON_INTERPRET=1 the same kernels run on host memory."""
