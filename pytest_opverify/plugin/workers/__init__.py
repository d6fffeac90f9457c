"""What keeps a run going when a kernel crashes, hangs or leaves its device unusable."""
