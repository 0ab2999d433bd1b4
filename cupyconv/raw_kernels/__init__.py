"""Our own CUDA kernels. Each method is a Python planner beside the CUDA that it launches."""
