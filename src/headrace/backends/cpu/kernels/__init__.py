"""The kernels. Only the compiler's process imports them.

A kernel is a function `(item, thread, args)` that does one independent item of work. It is compiled for the element
types of the arrays that it is given, so one source serves bfloat16, float16 and float32.

Output must not depend on the batch or on the threads. So every sum has one order, whichever item computes it, and
there is no fast-math.
"""
