"""Weights that stay coded, on the GPU or in pinned memory, and are decoded for each use.

`attach` turns each large parameter into a `CodedTensor`, whose operators read a `Weight`. A
`Residency` knows where one model's weights are, and its `Prefetcher` brings those on the host.
"""
