# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# cython: auto_pickle=False, embedsignature=False
"""The binding: borrows arrays, checks arguments, and calls C once a batch.

The parts are compiled as one module, so that calls between them cost nothing.
"""

cimport numpy as cnp

cnp.import_array()

include "_dlpack.pxi"
include "_arrays.pxi"
include "_placed.pxi"
include "_rows.pxi"
include "_settings.pxi"
include "_call.pxi"
include "_launch.pxi"
include "_tokens.pxi"
include "_reductions.pxi"
include "_transforms.pxi"
include "_shards.pxi"
include "_chain.pxi"
include "_device_chain.pxi"
include "_beam.pxi"
include "_verify.pxi"
include "_machine.pxi"
