"""The code interpreter's server and kernels. They run in the guest, so they import nothing else of Space.

A kernel is a child process with two more pipes, whose descriptors are its last arguments. It reads cells
from the first. To the second it writes one JSON object a line: `ready` once; then for each cell `started`
as soon as SIGINT would interrupt it, any `result` and `error`, and `done`. Its output is the cell's.
"""
