//===- Schedules.td - The schedule of each back end --------*- tablegen -*-===//

#ifndef GEMM_SCHEDULES_TD
#define GEMM_SCHEDULES_TD

include "MoeDialect/Moe/GemmSchedule.td"
include "mlir/IR/AttrTypeBase.td"

def Gemm_Dialect : Dialect {
  let name = "gemm";
  let cppNamespace = "::mlir::moe";
  let summary = "The schedules of the GEMM back ends";
  let description = [{
    A schedule says how one back end cuts a grouped GEMM into tiles, and with
    which instructions it multiplies. It starts with that *unit*, and lists the
    fields that are not at their defaults. All back ends have these:

    | Field | Meaning |
    |---|---|
    | `tile_rows` | The tile size along M: the most tokens in a tile |
    | `row_step` | A tile's tokens are multiplied in multiples of this, or this many at a time |
    | `tile_columns` | The tile size along N: output features, over all projections |
    | `k_splits` | Split-K: the parts that the sum over K is cut into, which a second kernel adds |
  }];
  let useDefaultAttributePrinterParser = 1;
}

/// Holds the struct `Schedule` of the back end's namespace.
class Gemm_Schedule<string name, string backend>
    : AttrDef<Gemm_Dialect, name # "Schedule",
              [DeclareAttrInterfaceMethods<Moe_GemmSchedule>]> {
  let mnemonic = backend;
  let parameters = (ins "::mlir::moe::" # backend # "::Schedule":$value);
  let hasCustomAssemblyFormat = 1;
  let extraClassDefinition = [{
    Attribute $cppClass::parse(AsmParser &parser, Type) {
      return parseSchedule<$cppClass>(parser);
    }
    void $cppClass::print(AsmPrinter &printer) const {
      printSchedule(printer, getValue());
    }
    GemmTiling $cppClass::getTiling() const { return getImpl()->value; }
    StringRef $cppClass::getUnit() const { return getValue().getUnit(); }
    std::string $cppClass::describe() const {
      return describeSchedule(getValue());
    }
    bool $cppClass::canQuantiseOutput() const {
      return getValue().canQuantiseOutput();
    }
    std::string $cppClass::findViolation(const OperandTypes &types,
        const moert::WeightLayout &layout) const {
      return getValue().findViolation(types, layout);
    }
  }];
}

def Gemm_CpuScheduleAttr : Gemm_Schedule<"Cpu", "cpu"> {
  let summary = "Cache blocking around a CPU's micro-kernel";
  let description = [{
    The unit is `simd` for f32 vectors, `dot` for AVX-512's bf16 dot products,
    or `amx`. `tile_k` is the extent of K in a cache block. With `gemv = 1`, a tile has
    at most 4 rows, which are multiplied by the weights straight from memory.

    ```mlir
    func.func private @f() attributes {schedule =
      #gemm.cpu<amx, tile_rows = 96, row_step = 32, tile_columns = 64, tile_k = 512>}
    ```
  }];
}

def Gemm_SimtScheduleAttr : Gemm_Schedule<"Simt", "simt"> {
  let summary = "A warp for each tile, on any GPU and without tensor cores";
  let description = [{
    The unit is `fma`.

    ```mlir
    func.func private @f() attributes {schedule =
      #gemm.simt<fma, tile_rows = 8, row_step = 8, tile_columns = 128>}
    ```
  }];
}

def Gemm_Sm80ScheduleAttr : Gemm_Schedule<"Sm80", "sm80"> {
  let summary = "A persistent kernel on `mma.sync`, for any GPU from Ampere on";
  let description = [{
    The unit is `mma`.

    | Field | Meaning |
    |---|---|
    | `tile_k` | The extent of K in one stage of the pipeline |
    | `stages` | The stages of the pipeline |
    | `warps` | Those of a block, which all copy and multiply: 4 or 8 |
    | `warps_m` | At 2 the warps form two groups that share a tile's tokens out. At 1 each warp has all tokens, and columns of its own |
    | `occupancy` | The blocks that share a multiprocessor |
    | `dynamic_scheduler`, `discard` | As in `#gemm.sm90` |

    ```mlir
    func.func private @f() attributes {schedule =
      #gemm.sm80<mma, tile_rows = 128, row_step = 8, tile_columns = 256,
                 tile_k = 64, stages = 3, warps = 8, warps_m = 2>}
    ```
  }];
}

def Gemm_Sm90ScheduleAttr : Gemm_Schedule<"Sm90", "sm90"> {
  let summary = "A persistent, warp-specialised kernel on Hopper's tensor cores";
  let description = [{
    The unit is `wgmma`, or `mma` where weights that are dequantised to 16 bits
    meet at most 48 tokens in a block, through `mma.sync`.

    | Field | Meaning |
    |---|---|
    | `tile_k` | The extent of K in one stage of the pipeline |
    | `stages` | The stages of the pipeline |
    | `consumers` | The warpgroups that multiply: 1 or 2 |
    | `ping_pong` | At 1 the consumers take tiles in turn, so that one stores while the other multiplies. At 0 they share each tile's columns |
    | `cluster_size` | At 2 a cluster of two blocks shares a tile's tokens out, and multicasts its weights |
    | `rows_as_a` | At 1 the tokens are `wgmma`'s A operand, 64 at a time, so that a thread has few of their scales to apply |
    | `lookahead` | At 1 a consumer waits for the next stage, and decodes its first weights, while a stage's last MMAs run |
    | `dynamic_scheduler` | At 1 the tile scheduler is dynamic: blocks claim their next tile from a counter, which keeps tiles that share data together in time. It is only for routed experts |
    | `evict_first` | At 1 the weights are the first to leave L2 |
    | `prefetch` | At 1 blocks bring the first weights into L2 while they wait for the previous kernel |
    | `discard` | At 1 the `moe.fused_combine` that the result's rows lead to drops them from L2 |
    | `consumer_registers` | The registers that each thread of two consumers takes with `setmaxnreg`; the producers keep the rest. At 0 none move |

    ```mlir
    func.func private @f() attributes {schedule =
      #gemm.sm90<wgmma, tile_rows = 64, row_step = 16, tile_columns = 128,
                 tile_k = 64, stages = 4, consumers = 2, ping_pong = 1>}
    ```
  }];
}

#endif // GEMM_SCHEDULES_TD
