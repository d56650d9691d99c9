"""What lies around the peers' GEMMs: the sort, which is free, and Triton kernels, which are timed.

A kernel that is given `places` touches only those rows of a sorted array, so padding costs nothing.
One that `overlaps` is a programmatic dependent launch, for peers whose own kernels are.
"""

from bench.peers.glue.activation import activate, swiglu_of_pairs
from bench.peers.glue.quantisation import quantise
from bench.peers.glue.scattering import scatter
from bench.peers.glue.sorting import Sorted, sort_into_blocks, sort_into_slabs
from bench.peers.glue.summing import sum_rows

__all__ = [
    "Sorted",
    "activate",
    "quantise",
    "scatter",
    "sort_into_blocks",
    "sort_into_slabs",
    "sum_rows",
    "swiglu_of_pairs",
]
