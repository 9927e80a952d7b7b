"""The CPU back end: Numba kernels with vector IR, recorded once and replayed by a team of threads."""
