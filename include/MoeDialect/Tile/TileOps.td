//===- TileOps.td - What one work item computes ------------*- tablegen -*-===//

#ifndef TILE_OPS_TD
#define TILE_OPS_TD

include "MoeDialect/Moe/MoeAttrs.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::mlir::tile";
  let summary = "Kernels, without threads or barriers";
  let description = [{
    A kernel says what one work item computes, sequentially. Values are i1, i32
    and f32, as scalars or one-dimensional vectors, so `arith`, `math`, `scf`
    and a few `vector` ops do the arithmetic. Narrower numbers exist in memory
    alone, and are f32 as values. So does i64, which saturates to i32, and so do
    ui8 and ui16, which are raw bits in an i32. Indices are i32; the offsets made from them
    have 64 bits.

    Kernels stand in a host function `(tokens: i32, inputs..., results...)` and
    run in order. The `?` in a buffer's type is the token count.
  }];
  let useDefaultTypePrinterParser = 1;
  let dependentDialects = ["::mlir::moe::MoeDialect",
                           "::mlir::scf::SCFDialect",
                           "::mlir::vector::VectorDialect"];
}

class Tile_Op<string mnemonic, list<Trait> traits = []>
    : Op<Tile_Dialect, mnemonic, traits>;

def Tile_TensorMapType : TypeDef<Tile_Dialect, "TensorMap"> {
  let mnemonic = "tensor_map";
  let summary = "a descriptor for the tensor memory accelerator (TMA)";
}

def Tile_PendingType : TypeDef<Tile_Dialect, "Pending"> {
  let mnemonic = "pending";
  let summary = "a collective that has started";
}

class Tile_ValueOf<list<Type> elements>
    : AnyTypeOf<[AnyTypeOf<elements>, FixedVectorOfRankAndType<[1], elements>]>;

defvar Tile_Elements = [BF16, F16, F32, I32, F8E4M3FN, F8E8M0FNU, I8,
                        UI8, UI16, I64];
def Tile_Buffer : MemRefOf<Tile_Elements>;
def Tile_StaticBuffer : StaticShapeMemRefOf<Tile_Elements>;
def Tile_Positive : ConfinedAttr<I64Attr, [IntPositive]>;

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

def Tile_BufferOp : Tile_Op<"buffer"> {
  let summary = "Scratch memory, which holds garbage at first";
  let description = [{
    In a host function it is part of the workspace, `at` a byte offset once
    that is planned. Inside a kernel, each block has its own.

    ```mlir
    func.func @scratch() {
      %logits = tile.buffer at 256 : memref<16x8xf32>
      return
    }
    ```
  }];
  let arguments = (ins OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$offset);
  let results = (outs Res<Tile_StaticBuffer, "", [MemAlloc]>:$result);
  let assemblyFormat = "(`at` $offset^)? attr-dict `:` type($result)";
}

def Tile_WeightOp : Tile_Op<"weight",
    [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "The memory of a weight";
  let description = [{
    Refers to a plane of a `moe.packed_weight`, or to a `moe.weight` as it is
    declared.

    ```mlir
    moe.weight @bias : tensor<8xf32>
    func.func @use() {
      %bias = tile.weight @bias : memref<8xf32>
      return
    }
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$weight,
      DefaultValuedAttr<Moe_PlaneAttr, "::moert::Plane::Values">:$plane);
  let results = (outs Tile_StaticBuffer:$result);
  let assemblyFormat = "$weight (`plane` `` $plane^)? attr-dict `:` type($result)";
}

def Tile_ParameterOp : Tile_Op<"parameter",
    [Pure, DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "A part of the memory of a parameter";
  let description = [{
    The result has a type, strides and an offset of its own, and lies within the
    `moe.parameter`. On a GPU that starts at a multiple of 16 bytes.

    ```mlir
    moe.parameter @biases from "bias" : memref<8x64xbf16>
    func.func @use() {
      %odd = tile.parameter @biases : memref<8x32xbf16, strided<[64, 2], offset: 1>>
      return
    }
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$parameter);
  let results = (outs Tile_StaticBuffer:$result);
  let assemblyFormat = "$parameter attr-dict `:` type($result)";
}

def Tile_IndirectOp : Tile_Op<"indirect", [Pure]> {
  let summary = "In a kernel, the buffer at an address that memory holds";
  let description = [{
    The address may change between launches, even those of one CUDA graph.

    ```mlir
    func.func @use(%address: memref<1xi64>) {
      %records = tile.indirect %address : memref<1xi64> to memref<8x32xi32>
      return
    }
    ```
  }];
  let arguments = (ins StaticShapeMemRefOf<[I64]>:$address);
  let results = (outs Tile_StaticBuffer:$result);
  let assemblyFormat = "$address attr-dict `:` type($address) `to` type($result)";
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

def Tile_KernelOp : Tile_Op<"kernel",
    [NoTerminator, SingleBlock, NoRegionArguments,
     HasParent<"::mlir::func::FuncOp">]> {
  let summary = "One launch";
  let description = [{
    Holds one `tile.for_each`, whose items spread over the device, or several.
    Several run in order on a single block, and each sees the writes of those
    before it. With `repeating`, the last still spreads over the device, and
    every block first runs all of the others by itself. Ops beside them only
    compute values. `expanded` keeps, for reports, the schedule of a GEMM that
    has become loops.

    `moe-plan-overlap` sets the rest:

    | Keyword | Meaning |
    |---|---|
    | `spare_blocks` | This many further blocks share the earlier phases out, in place of every block repeating them |
    | `early_fetch` | Under PDL, its GEMM fetches weights before it waits for the previous kernel |
    | `early_release` | Under PDL, it lets the next kernel start before that wait |

    ```mlir
    func.func @clear(%tokens: i32, %out: memref<?x32xf32>) {
      tile.kernel "clear" {
        %c0 = arith.constant 0 : i32
        %zeros = arith.constant dense<0.0> : vector<32xf32>
        tile.for_each %token < %tokens max 16 {
          tile.store %zeros, %out[%token, %c0]
              : vector<32xf32>, memref<?x32xf32>[i32, i32]
        }
      }
      return
    }
    ```
  }];
  let arguments = (ins StrAttr:$label,
                       OptionalAttr<Moe_ScheduleAttr>:$schedule,
                       UnitAttr:$repeating, OptionalAttr<Tile_Positive>:$spare_blocks,
                       UnitAttr:$early_fetch, UnitAttr:$early_release);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $label (`repeating` $repeating^)? (`spare_blocks` $spare_blocks^)?
    (`early_fetch` $early_fetch^)? (`early_release` $early_release^)?
    (`expanded` $schedule^)?
    attr-dict-with-keyword $region
  }];
  let extraClassDeclaration = [{
    /// The phase whose items spread over the device; null if the kernel runs
    /// on one block.
    ForEachOp getSpreadPhase();
    /// The kernel's `tile.matmul`, or null.
    MatmulOp getMatmul();
  }];
  let hasRegionVerifier = 1;
}

def Tile_ForEachOp : Tile_Op<"for_each",
    [NoTerminator, SingleBlock, RecursiveMemoryEffects, HasParent<"KernelOp">]> {
  let summary = "Run independent work items";
  let description = [{
    Runs the body for each index below `count`, in any order and in parallel.
    `max` bounds the count, which the host may not know, and sizes the launch.
    With a `counter`, which starts at 0, a back end may hand the items out in
    order. The dynamic tile scheduler of a GEMM does so.
  }];
  let arguments = (ins I32:$count, Tile_Positive:$max_count,
                       Optional<MemRefRankOf<[I32], [1]>>:$counter);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Memory access
//===----------------------------------------------------------------------===//

defvar Tile_Indices = Variadic<Tile_ValueOf<[I32]>>;
defvar Tile_Mask = Optional<Tile_ValueOf<[I1]>>;
defvar Tile_AccessFormat = [{
  $buffer `[` $indices `]` (`if` $mask^ `:` type($mask))? attr-dict `:`
  type($value) `,` type($buffer) `` `[` type($indices) `]`
}];

def Tile_LoadOp : Tile_Op<"load", [AttrSizedOperandSegments]> {
  let summary = "Read a scalar, a run of a row, or scattered elements";
  let description = [{
    With scalar indices, a vector is a run along the last dimension. It starts
    at a multiple of its own length, and elements past the row's end read as
    zero. With any vector index, each element has its own indices. Elements
    that are masked off read as zero. Floats and i8 are widened to f32.

    ```mlir
    func.func @row(%x: memref<?x40xbf16>, %t: i32, %c: i32, %valid: i1) {
      %v = tile.load %x[%t, %c] if %valid : i1
          : vector<32xf32>, memref<?x40xbf16>[i32, i32]
      return
    }
    ```
  }];
  let arguments = (ins Arg<Tile_Buffer, "", [MemRead]>:$buffer,
                       Tile_Indices:$indices, Tile_Mask:$mask);
  let results = (outs Tile_ValueOf<[F32, I32]>:$value);
  let assemblyFormat = Tile_AccessFormat;
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store", [AttrSizedOperandSegments]> {
  let summary = "Write a scalar, a run of a row, or scattered elements";
  let description = [{
    Addresses as `tile.load` does, and skips what that would read as zero.
    Values are rounded to nearest even, and saturate at 448 for f8E4M3FN and 127
    for i8.
  }];
  let arguments = (ins Tile_ValueOf<[F32, I32]>:$value,
                       Arg<Tile_Buffer, "", [MemWrite]>:$buffer,
                       Tile_Indices:$indices, Tile_Mask:$mask);
  let assemblyFormat = !strconcat("$value `,`", Tile_AccessFormat);
  let hasVerifier = 1;
}

def Tile_IncrementOp : Tile_Op<"increment", [AttrSizedOperandSegments]> {
  let summary = "Add 1 to counters atomically, and return what they held";
  let description = [{
    Addresses as a scattered `tile.load` does. Elements that meet at one
    counter get distinct results, in an unspecified order.

    ```mlir
    func.func @count(%counts: memref<8xi32>, %ids: vector<32xi32>) {
      %place = tile.increment %counts[%ids]
          : vector<32xi32>, memref<8xi32>[vector<32xi32>]
      return
    }
    ```
  }];
  let arguments = (ins Arg<MemRefOf<[I32]>, "", [MemRead, MemWrite]>:$buffer,
                       Tile_Indices:$indices, Tile_Mask:$mask);
  let results = (outs FixedVectorOfRankAndType<[1], [I32]>:$value);
  let assemblyFormat = Tile_AccessFormat;
  let hasVerifier = 1;
}

def Tile_DiscardOp : Tile_Op<"discard"> {
  let summary = "Give up runs of scratch memory";
  let description = [{
    Afterwards the `length` elements from `column` on hold garbage, in each of
    `rows` that is not negative. `column` is a multiple of `length`, and a run
    ends with its row. A GPU that can drops the runs from L2 without writing them
    to memory, if they and the rows are whole lines of 128 bytes. Otherwise
    nothing happens.

    ```mlir
    func.func @drop(%rows: vector<32xi32>, %column: i32) {
      %scratch = tile.buffer : memref<64x512xbf16>
      tile.discard %scratch[%rows, %column] length 256
          : vector<32xi32>, memref<64x512xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Arg<Tile_StaticBuffer, "", [MemWrite]>:$buffer,
                       FixedVectorOfRankAndType<[1], [I32]>:$rows, I32:$column,
                       Tile_Positive:$length);
  let assemblyFormat = [{
    $buffer `[` $rows `,` $column `]` `length` $length attr-dict `:`
    type($rows) `,` type($buffer)
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// Computation
//===----------------------------------------------------------------------===//

def Tile_IotaOp : Tile_Op<"iota", [Pure]> {
  let summary = "Each element's own position";
  let description = [{
    `result[i] = i`

    ```mlir
    func.func @positions() {
      %positions = tile.iota : vector<32xi32>
      return
    }
    ```
  }];
  let results = (outs FixedVectorOfRankAndType<[1], [I32]>:$result);
  let assemblyFormat = "attr-dict `:` type($result)";
}

def Tile_ScanOp : Tile_Op<"scan", [Pure, SameOperandsAndResultType]> {
  let summary = "Exclusive prefix sum";
  let description = [{
    `result[i] = sum over j < i of input[j]`

    ```mlir
    func.func @offsets(%counts: vector<32xi32>) {
      %offsets = tile.scan %counts : vector<32xi32>
      return
    }
    ```
  }];
  let arguments = (ins FixedVectorOfRankAndType<[1], [I32]>:$input);
  let results = (outs FixedVectorOfRankAndType<[1], [I32]>:$result);
  let assemblyFormat = "$input attr-dict `:` type($result)";
}

def Tile_RoundOp : Tile_Op<"round", [Pure, SameOperandsAndResultType]> {
  let summary = "Round as a store and a load would";
  let description = [{
    In the body of a GEMM on tensor cores, the ops after it may reduce over the
    row, and see the accumulators only through it.

    ```mlir
    func.func @narrow(%x: vector<32xf32>) {
      %y = tile.round %x to bf16 : vector<32xf32>
      return
    }
    ```
  }];
  let arguments = (ins FixedVectorOfRankAndType<[1], [F32]>:$input,
                       TypeAttrOf<AnyTypeOf<[BF16, F16]>>:$precision);
  let results = (outs FixedVectorOfRankAndType<[1], [F32]>:$result);
  let assemblyFormat = "$input `to` $precision attr-dict `:` type($result)";
}

class Tile_Read<Type type> : Arg<Optional<type>, "", [MemRead]>;

def Tile_MatmulOp : Tile_Op<"matmul",
    [NoTerminator, SingleBlock, RecursiveMemoryEffects,
     AttrSizedOperandSegments, HasParent<"ForEachOp">]> {
  let summary = "Multiply a tile of rows by a tile of weights";
  let description = [{
    ```
    for row in [first_row, first_row + num_rows):
      source = row_sources[row] if gathering, else row
      p[m][c] = sum over i in this split of
                input[source, i] * weights[slot, projection m, column + c, i]
      body(row, p...)
    ```

    The whole loop over K is inside the op, so that each back end builds its own
    pipeline. The body is the epilogue; it takes one vector for each projection.
    `weights` is a packed weight with the given `layout`. `num_rows` is between
    1 and the schedule's `tile_rows`. The op ends its `tile.for_each`, each of
    whose work items is one tile.

    `quantized` weights come with the planes that their format has, except
    `row_scales`, which are left to the body. So are the input's scales, unless
    it has one for each `group` of values. Weights in a compressed layout come
    with their `escapes`.

    `in_place`, the weights are `[slot, projection, row, column]` and their scales
    `[slot, projection, row / rows, group]`, with any strides. The kernel then
    brings them into the layout as it loads them.
  }];
  let arguments = (ins Arg<MemRefRankOf<[BF16, F16, F32, F8E4M3FN, I8], [2]>, "", [MemRead]>:$input,
                       Tile_Read<MemRefRankOf<[I32], [1]>>:$row_sources,
                       I32:$first_row, I32:$num_rows,
                       Arg<Tile_StaticBuffer, "", [MemRead]>:$weights,
                       I32:$slot, I32:$column, I32:$split,
                       Moe_LayoutAttr:$layout, Moe_ScheduleAttr:$schedule,
                       OptionalAttr<Moe_QuantAttr>:$format,
                       Tile_Read<Tile_StaticBuffer>:$scales,
                       Tile_Read<Tile_StaticBuffer>:$zeros,
                       Tile_Read<StaticShapeMemRefOf<[I32]>>:$groups,
                       Tile_Read<StaticShapeMemRefOf<[I32]>>:$escapes,
                       Tile_Read<MemRefRankOf<[F32], [2]>>:$input_scales,
                       OptionalAttr<Tile_Positive>:$input_group,
                       UnitAttr:$in_place);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $input `[` $first_row `for` $num_rows `]`
    (`via` $row_sources^ `:` type($row_sources))?
    (`scaled` $input_scales^ `group` $input_group `:` type($input_scales))? `,`
    $weights `[` $slot `,` $column `]` (`in_place` $in_place^)?
    (`quantized` $format^)?
    (`scales` $scales^ `:` type($scales))? (`zeros` $zeros^ `:` type($zeros))?
    (`groups` $groups^ `:` type($groups))?
    (`escapes` $escapes^ `:` type($escapes))?
    `split` $split `layout` $layout
    `schedule` `(` $schedule `)` attr-dict
    `:` type($input) `,` type($weights) $region
  }];
  let extraClassDeclaration = [{
    moe::OperandTypes getGemmTypes();
    moe::GemmTiling getTiling() { return getSchedule().getTiling(); }
    /// The body's `tile.round`, or null.
    RoundOp getRounding();
    int64_t getNumProjections() { return getBody()->getNumArguments() - 1; }
    /// Of one slot.
    int64_t getNumPanels();
    /// The length of each of the body's vectors.
    int64_t getNumColumns() {
      return getTiling().tileColumns / getNumProjections();
    }
    /// The extent of K, and how much of it one split-K part covers.
    int64_t getDepth() { return getInput().getType().getDimSize(1); }
    int64_t getSplitDepth() {
      return getTiling().getSplitDepth(getDepth());
    }
  }];
  let hasVerifier = 1;
}

//===----------------------------------------------------------------------===//
// The host's side of lowered kernels
//===----------------------------------------------------------------------===//

def Tile_TensorMapOp : Tile_Op<"tensor_map", [Pure]> {
  let summary = "Describe a buffer to the tensor memory accelerator";
  let description = [{
    Views a buffer as 16-bit values with the given `shape`, outermost dimension
    first, to be copied a `box` at a time: with the 128-byte swizzle, unless it
    is `linear`. A dimension of -1 is the token count. There are 3 to 5
    dimensions. `strides` has the bytes of a step in all but the last; without
    them the values are dense.

    ```mlir
    func.func @describe(%x: memref<?x128xbf16>) {
      %map = tile.tensor_map %x shape [1, -1, 128] box [1, 16, 64]
          : memref<?x128xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Tile_Buffer:$buffer,
      DenseI64ArrayAttr:$shape, DenseI64ArrayAttr:$box, UnitAttr:$linear,
      OptionalAttr<DenseI64ArrayAttr>:$strides);
  let results = (outs Tile_TensorMapType:$result);
  let assemblyFormat = [{
    $buffer `shape` $shape (`strides` $strides^)? `box` $box (`linear` $linear^)?
    attr-dict `:` type($buffer)
  }];
  let hasVerifier = 1;
}

def Tile_LaunchOp : Tile_Op<"launch",
    [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Run a lowered kernel";
  let description = [{
    What is left of a `tile.kernel` once its body has become a function. On a
    CPU, `blocks` is the most workers that have something to do. `label` and
    `schedule` are for reports.
  }];
  let arguments = (ins SymbolRefAttr:$kernel, StrAttr:$label,
      Variadic<AnyTypeOf<[I32, Tile_Buffer, Tile_TensorMapType]>>:$arguments,
      Tile_Positive:$blocks,
      DefaultValuedAttr<I64Attr, "1">:$threads,
      DefaultValuedAttr<I64Attr, "0">:$shared_bytes,
      OptionalAttr<Moe_ScheduleAttr>:$schedule);
  let assemblyFormat = [{
    $label $kernel `(` $arguments `)` `blocks` $blocks (`threads` $threads^)?
    (`shared_bytes` $shared_bytes^)? (`schedule` `(` $schedule^ `)`)?
    attr-dict (`:` type($arguments)^)?
  }];
}

#endif // TILE_OPS_TD
