//===- MoeFusedOps.td - The ops that passes produce --------*- tablegen -*-===//

#ifndef MOE_FUSED_OPS_TD
#define MOE_FUSED_OPS_TD

include "MoeDialect/Moe/MoeShardedOps.td"

def Moe_SortOp : Moe_Op<"sort", [Pure]> {
  let summary = "Group choices by expert";
  let description = [{
    The plan of `moe.dispatch`, without the copy: choice `(t, j)` gets a row in
    group `ids[t, j]` if that is below `groups`. `own` and `below` mean what
    they do there.

    ```mlir
    func.func @group(%ids: tensor<?x2xi32>) {
      %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_GivenIds:$ids,
                       ConfinedAttr<I64Attr, [IntPositive]>:$num_groups,
                       UnitAttr:$own, Moe_IdLimit:$limit);
  let results = (outs Moe_PlanType:$plan);
  let assemblyFormat = [{
    (`own` $own^)? $ids (`below` $limit^)? `groups` $num_groups attr-dict
    `:` type($ids)
  }];
}

def Moe_AlwaysOp : Moe_Op<"always", [Pure]> {
  let summary = "Add choices that every token makes";
  let description = [{
    The results are `ids` and `weights`, followed by the experts from `first`
    on, each with the weight `factor[t, 0]`, or 1. A shared expert runs so among
    the routed ones.

    ```mlir
    func.func @share(%ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
      %all:2 = moe.always %ids, %w first 8 : (tensor<?x2xi32>, tensor<?x2xf32>)
          -> (tensor<?x3xi32>, tensor<?x3xf32>)
      return
    }
    ```
  }];
  let arguments = (ins Moe_Ids:$ids, Moe_F32Tokens:$weights,
                       Optional<Moe_F32Tokens>:$factor,
                       ConfinedAttr<I64Attr, [IntPositive]>:$first);
  let results = (outs Moe_Ids:$all_ids, Moe_F32Tokens:$all_weights);
  let assemblyFormat = [{
    operands `first` $first attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Moe_GatherOp : Moe_Op<"gather", [Pure]> {
  let summary = "Copy tokens into the rows of a plan";
  let description = [{
    `rows[plan.row(t, j)] = tokens[t]`

    It remains only where the rows feed something other than a GEMM, since
    `moe.fused_gemm` gathers while it loads.

    ```mlir
    func.func @copy(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
      %rows = moe.gather %x, %plan : tensor<?x64xbf16> -> !moe.rows<8, 64xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$tokens, Moe_PlanType:$plan);
  let results = (outs Moe_Rows:$rows);
  let assemblyFormat = [{
    $tokens `,` $plan attr-dict `:` type($tokens) `->` qualified(type($rows))
  }];
  let hasVerifier = 1;
}

def Moe_QuantizeOp : Moe_Op<"quantize", [Pure, Moe_UsesWeights]> {
  let summary = "Quantise activations to 8 bits";
  let description = [{
    `input[r, n]` is about `values[r, n] * scales[r, n / group]`

    `weights` are those whose `inputs` ask for it, and `packed` has their static
    scale, if they have one.

    ```mlir
    moe.weight @w : tensor<64x256xbf16>
        quantized <codes = e4m3, scales = f32> inputs <codes = e4m3, group = 128>
    func.func @round(%x: tensor<?x256xbf16>) {
      %values, %scales = moe.quantize %x for [@w]
          : tensor<?x256xbf16> -> tensor<?x256xf8E4M3FN>, tensor<?x2xf32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_TokensOrRows:$input, FlatSymbolRefArrayAttr:$weights,
                       OptionalAttr<FlatSymbolRefAttr>:$packed);
  let results = (outs Moe_Quantised:$values, Moe_TokensOrRows:$scales);
  let assemblyFormat = [{
    $input `for` $weights (`packed` $packed^)? attr-dict `:` type($input) `->`
    type($values) `,` type($scales)
  }];
  let builders = [OpBuilder<(ins "::mlir::Value":$input,
                                 "::mlir::ArrayAttr":$weights,
                                 "ScalingAttr":$scaling)>];
  let extraClassDeclaration = [{
    ScalingAttr getScaling();
    /// Whether a run of `length` results that starts at a multiple of that
    /// holds just one scale's values.
    bool fitsRun(int64_t length);
  }];
}

def Moe_FusedGemmOp : Moe_Op<"fused_gemm",
    [Pure, IsolatedFromAbove, AttrSizedOperandSegments, Moe_UsesWeights]> {
  let summary = "GEMMs with their gather, activation and weighting";
  let description = [{
    ```
    p[m]         = sum over i of source(r)[i] * weights[m][expert(r), n, i]
    result[r, n] = body(p..., extras[r, n]...) * routing[choice(r)]
    ```

    Without a plan, `r` runs over tokens and the weights are plain matrices.
    With one it is a grouped GEMM, and `r` runs over the plan's rows; if the
    input is then a tensor, `source(r)` is the row's token. The last factor is
    there only with `weighted`. An input of quantised values is `scaled` as
    `moe.quantize` has it. `packed` names the weights as the kernel reads them,
    and `compressed` asks for a layout with exact compression.

    ```mlir
    moe.weight @a : tensor<8x32x64xbf16>
    moe.weight @b : tensor<8x32x64xbf16>
    func.func @gated(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
      %h = moe.fused_gemm %x, [@a, @b] by %plan
          : tensor<?x64xbf16> -> !moe.rows<8, 32xbf16> {
      ^bb0(%a: f32, %b: f32):
        %product = arith.mulf %a, %b : f32
        moe.yield %product
      }
      return
    }
    ```
  }];
  let arguments = (ins AnyTypeOf<[Moe_TokensOrRows, Moe_Quantised]>:$input,
                       Optional<Moe_TokensOrRows>:$scales,
                       FlatSymbolRefArrayAttr:$weights,
                       Optional<Moe_PlanType>:$plan,
                       Optional<Moe_Tokens>:$routing,
                       Variadic<Moe_TokensOrRows>:$extras,
                       OptionalAttr<Moe_ScheduleAttr>:$schedule,
                       OptionalAttr<FlatSymbolRefAttr>:$packed,
                       UnitAttr:$compressed);
  let results = (outs Moe_TokensOrRows:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $input `,` $weights (`by` $plan^)?
    (`scaled` `(` $scales^ `:` type($scales) `)`)?
    (`weighted` `(` $routing^ `:` type($routing) `)`)?
    (`extras` `(` $extras^ `:` type($extras) `)`)?
    (`compressed` $compressed^)? (`schedule` `(` $schedule^ `)`)?
    (`packed` $packed^)?
    attr-dict `:` type($input) `->` type($result) $body
  }];
  let extraClassDeclaration = [{
    /// The weights' names joined by `_`; kernels and options go by it.
    std::string getLabel();
    /// The first weight; any other has the same type and format.
    WeightOp getFirstWeight();
    ::mlir::RankedTensorType getWeightType();
    /// Whether it is one dot product for each token, which takes neither a
    /// schedule nor packed weights.
    bool isDot();
    /// The op that is the only user of the result and quantises it, or null.
    QuantizeOp getQuantiser();
    /// Whether tiles of this shape hold all that such an op needs.
    bool fitsQuantiser(const GemmTiling &tiling);
    /// Fused output quantisation: whether, under its schedule, its epilogue
    /// does the work of that op.
    bool fusesQuantiser();
    OperandTypes getGemmTypes();
    /// Whether the rows are read from their tokens while loading.
    bool gathers() {
      return getPlan() && !::llvm::isa<RowsType>(getInput().getType());
    }
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Moe_FusedCombineOp : Moe_Op<"fused_combine",
    [Pure, IsolatedFromAbove, AttrSizedOperandSegments]> {
  let summary = "The sum over choices, with what follows it";
  let description = [{
    ```
    sum          = sum over j of routing[t, j] * rows[plan.row(t, j), n]
    result[t, n] = body(sum, extras[t, n]...)
    ```

    Without `weighted`, every factor is 1. `apart` is as on `moe.combine`.

    ```mlir
    func.func @residual(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %plan = moe.sort %ids groups 8 : tensor<?x2xi32>
      %rows = moe.gather %x, %plan : tensor<?x64xbf16> -> !moe.rows<8, 64xbf16>
      %y = moe.fused_combine %rows by %plan extras(%x : tensor<?x64xbf16>)
          : !moe.rows<8, 64xbf16> -> tensor<?x64xbf16> {
      ^bb0(%sum: f32, %extra: f32):
        %total = arith.addf %sum, %extra : f32
        moe.yield %total
      }
      return
    }
    ```
  }];
  let arguments = (ins Moe_Rows:$rows, Moe_PlanType:$plan,
                       Optional<Moe_Tokens>:$routing,
                       Variadic<Moe_Tokens>:$extras, UnitAttr:$apart);
  let results = (outs Moe_Tokens:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    (`apart` $apart^)? $rows `by` $plan (`weighted` `(` $routing^ `:` type($routing) `)`)?
    (`extras` `(` $extras^ `:` type($extras) `)`)?
    attr-dict `:` qualified(type($rows)) `->` type($result) $body
  }];
  let extraClassDeclaration = [{
    /// Whether a `moe.reply` makes the sums, since it knows where they must go.
    bool isPartOfReply();
  }];
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Moe_PackedWeightOp : Moe_Op<"packed_weight",
    [Symbol, HasParent<"::mlir::ModuleOp">, Moe_UsesWeights]> {
  let summary = "Weights in the order that a kernel reads them";
  let description = [{
    Adds a layout to the recipes of one or more weights of the same type. The
    loader applies it; see `#moe.layout`.

    `repacked` weights go `into` a parameter of bytes with a row for each expert.
    Their planes follow one another there, from the given offset on. Weights that
    are read in place stay as they are, and a kernel brings each block into the
    layout as it loads it.

    The escapes of `compact` weights are not in those rows. All share one plane,
    whose address is in the parameter `escapes`.

    ```mlir
    moe.weight @gate : tensor<8x32x64xbf16>
    moe.weight @up : tensor<8x32x64xbf16>
    moe.packed_weight @gate_up.packed = [@gate, @up]
        layout <rows = 64, depth = 64, interleave = 8>
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       FlatSymbolRefArrayAttr:$weights,
                       Moe_LayoutAttr:$layout,
                       OptionalAttr<FlatSymbolRefAttr>:$into,
                       OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$offset,
                       OptionalAttr<FlatSymbolRefAttr>:$escapes);
  let assemblyFormat = [{
    $sym_name `=` $weights `layout` $layout (`into` $into^ `at` $offset)?
    (`escapes` $escapes^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The shape in memory. The values' is without the last dimension if that
    /// is 1, so that a run of rows can be loaded. Null if there is no such plane.
    ::mlir::MemRefType getBufferType(Plane plane = Plane::Values);
    WeightOp getFirstWeight();
    ::moert::PackedWeight describe();
    /// The parameter that holds a plane; null for weights that are loaded.
    ::mlir::FlatSymbolRefAttr getParameter(Plane plane);
    /// What one expert takes in the parameter of repacked weights: in the planes
    /// before `end`, or in all.
    int64_t getSlotBytes(std::optional<Plane> end = std::nullopt);
  }];
}

#endif // MOE_FUSED_OPS_TD
