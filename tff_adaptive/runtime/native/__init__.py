"""Faster kernels for clients' training, compiled on the spot. They change a result by rounding.

The computation stays as TFF defined it, in stock ops. `rewrite` swaps some of them for these in
the graph that the runtime is about to run. docs/performance.md says which, and what they gain.

XLA is no substitute. On a dense model's whole step it saves under a tenth, and compiles again for
each size of last batch. On a client's whole loop it is slower than TensorFlow's own kernels, and
far slower for convolutions.
"""
