"""How the experts' weights are stored, and what follows from that for a measurement."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Format:
    """A block of a matrix shares one scale."""

    name: str
    value_bits: int
    scale_bytes: int = 0
    block_rows: int = 1
    #: The first that divides a shape's sizes applies. Without any, a block is a whole row.
    block_depths: tuple[int, ...] = ()
    #: Of both operands, as the tensor cores get them.
    gemm_bits: int = 16
    error_limit: float = 1.5e-2
    #: Only those that give the tensor cores the same operands, with the same scales.
    peers: tuple[str, ...] = ()
    #: The format whose time ours is also compared with.
    baseline: str | None = None
    #: What moe-run needs beyond the checkpoint.
    options: tuple[str, ...] = ()

    def find_block_depth(self, *sizes: int) -> int | None:
        fitting = (d for d in self.block_depths if all(size % d == 0 for size in sizes))
        return next(fitting, None)


BF16 = Format(
    "bf16",
    16,
    peers=("vllm", "triton_kernels", "grouped_mm", "deep_gemm", "flashinfer", "transformers"),
)
FP8 = Format(
    "fp8",
    8,
    scale_bytes=4,
    block_rows=128,
    block_depths=(128,),
    gemm_bits=8,
    error_limit=6e-2,
    peers=("vllm", "deep_gemm", "humming"),
)
INT8 = Format("int8", 8, scale_bytes=2, gemm_bits=8, error_limit=2.5e-2, baseline="fp8")
MXFP4 = Format("mxfp4", 4, scale_bytes=1, block_depths=(32,), peers=("triton_kernels", "humming"))
MXFP4_FP8 = replace(
    MXFP4,
    name="mxfp4-fp8",
    gemm_bits=8,
    error_limit=FP8.error_limit,
    peers=("humming",),
    baseline="mxfp4",
    options=("--fp8-activations",),
)
W4A16 = Format(
    "w4a16", 4, scale_bytes=2, block_depths=(128, 64, 32), peers=("humming",), baseline="mxfp4"
)

FORMATS = {format.name: format for format in (BF16, FP8, INT8, MXFP4, MXFP4_FP8, W4A16)}
