"""Times moe-run beside hand-written MoE kernels. See docs/benchmark.md."""
