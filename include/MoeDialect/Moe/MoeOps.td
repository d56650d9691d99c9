//===- MoeOps.td - The ops that a layer is written in ------*- tablegen -*-===//

#ifndef MOE_OPS_TD
#define MOE_OPS_TD

include "MoeDialect/Moe/MoeAttrs.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar Moe_UsesWeights = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Moe_ParameterOp : Moe_Op<"parameter", [Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declare a tensor that the caller owns, and passes to every call";
  let description = [{
    The type has its shape and its strides. Any type of 8 bits is i8, as the
    weights that lie `in` it say what its elements mean.

    ```mlir
    moe.parameter @both from "gate_up" : memref<8x64x16xbf16>
    moe.weight @up : tensor<8x32x16xbf16> from "gate_up" part 1 of 2
        in [#moe.view<of = @both, expert_stride = 1024, row_stride = 16,
                      column_stride = 1, first_row = 32>]
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, StrAttr:$source,
      TypeAttrOf<StaticShapeMemRefOf<[Moe_Float, I8, I32, I64]>>:$type);
  let assemblyFormat = "$sym_name `from` $source `:` $type attr-dict";
  let extraClassDeclaration = [{
    ::mlir::MemRefType getBufferType() {
      return ::llvm::cast<::mlir::MemRefType>(getType());
    }
  }];
  let hasVerifier = 1;
}

def Moe_WeightOp : Moe_Op<"weight",
    [Symbol, HasParent<"::mlir::ModuleOp">, Moe_UsesWeights]> {
  let summary = "Declare a weight and where a checkpoint keeps it";
  let description = [{
    A weight holds a recipe, never data. It is a vector `[N]`, a matrix
    `[N, K]` or a matrix for each expert `[E, N, K]`; matrices are
    `[out, in]`. Stored values are converted to the element type on loading.

    `from` names the checkpoint's tensor and defaults to the weight's own
    name. With `{e}` in it, each expert has a tensor of its own, and with
    `{e+N}` their numbers start at N. With
    `part p of n` the tensor stacks `n` matrices by rows, and this is the
    `p`-th, counted from 0; if `interleaved`, their rows alternate. With
    `span s` the weight is `s` such parts. A `transposed` tensor holds its
    matrices as `[in, out]`. Dimensions of size 1 may be added or left out in
    the checkpoint, and the first two may be joined or split. With `spare n` a
    stack has `n` further matrices, which are not read.

    A `quantized` matrix stays in the given `#moe.quant`, and its element type
    is the least precision that it is multiplied in. Floats in the checkpoint
    are quantised on loading. GEMMs may quantise their `inputs` as the
    `#moe.scaling` says.

    A weight `in` parameters is not loaded. It has a `#moe.view` for each plane,
    through which kernels read it in place. If it is a `repacked` matrix, a
    kernel packs it first; one that quantises floats then has only their view.
    If it is `compact` and gets compressed, it keeps no room for escapes.
    Either all weights of a layer are in parameters, or none.

    Passes add the rest. With `shard`, the type is that of one rank's part. With
    `placed E`, the first dimension counts slots, which the runtime fills from E
    experts. `state` is not loaded at all, but kept by the runtime. With
    `appending @w`, the last experts are the matrix `@w`, cut by rows or by
    columns into matrices of their size.

    ```mlir
    moe.weight @router : tensor<8x64xbf16>
    moe.weight @down : tensor<8x64x32xbf16> from "experts.{e}.down_proj.weight"
    moe.weight @up : tensor<8x32x64xbf16> from "experts.gate_up_proj" part 1 of 2
    moe.weight @gate : tensor<8x256x256xbf16>
        quantized <codes = e4m3, scales = f32, group = 128, rows = 128>
        inputs <codes = e4m3, group = 128>
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       TypeAttrOf<StaticShapeTensorOf<[Moe_Float, I32]>>:$type,
                       OptionalAttr<StrAttr>:$source,
                       OptionalAttr<I64Attr>:$part,
                       OptionalAttr<I64Attr>:$parts,
                       OptionalAttr<Moe_ShardAttr>:$shard,
                       UnitAttr:$interleaved, UnitAttr:$transposed,
                       OptionalAttr<I64Attr>:$placed, UnitAttr:$state,
                       OptionalAttr<FlatSymbolRefAttr>:$appending,
                       OptionalAttr<Moe_QuantAttr>:$format,
                       OptionalAttr<Moe_ScalingAttr>:$inputs,
                       OptionalAttr<TypedArrayAttrBase<Moe_ViewAttr, "views">>:$views,
                       UnitAttr:$repacked, UnitAttr:$compact,
                       OptionalAttr<I64Attr>:$span,
                       OptionalAttr<I64Attr>:$spare);
  let assemblyFormat = [{
    $sym_name `:` $type (`from` $source^)? (`part` $part^ `of` $parts)?
    (`span` $span^)? (`spare` $spare^)?
    (`interleaved` $interleaved^)? (`transposed` $transposed^)?
    (`quantized` $format^)? (`inputs` $inputs^)?
    (`placed` $placed^)? (`state` $state^)?
    (`appending` $appending^)? (`shard` $shard^)?
    (`in` $views^)? (`repacked` $repacked^)? (`compact` $compact^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The name of the checkpoint's tensor, possibly holding `{e}`.
    ::llvm::StringRef getSourceName() {
      return getSource().value_or(getSymName());
    }
    /// Whether ranks and slots share the two out in the same way.
    bool isCutLike(WeightOp other) {
      return getShard() == other.getShard() && getPlaced() == other.getPlaced();
    }
    bool isQuantisedLike(WeightOp other) {
      return getFormat() == other.getFormat() && getInputs() == other.getInputs();
    }
    bool asksForFp8() {
      return getInputs() && getInputsAttr().getCodes() == ::moert::Codec::E4M3;
    }
    /// What its values and their scales take, without padding.
    double getBitsPerValue();
    /// Its `quantized` and `inputs` together; absent for floats.
    std::optional<::moert::WeightFormat> getWeightFormat();
    /// The shape before any sharding.
    ::llvm::ArrayRef<int64_t> getWholeShape();
    /// The experts that `appending` gives.
    int64_t getNumAppended();
    /// Null if it has none for that plane.
    ViewAttr getView(Plane plane = Plane::Values);
    bool isInPlace() { return getViews() && !getRepacked(); }
    /// Whether one GEMM can read this as its first projection, and `next` as its
    /// second: in parameters, they may differ only in where their rows start.
    bool canPrecede(WeightOp next);
    /// In memory, unless it is packed: a last dimension of 1 is left out.
    ::mlir::MemRefType getBufferType();
  }];
  let hasVerifier = 1;
}

def Moe_LinearOp : Moe_Op<"linear", [Pure, Moe_UsesWeights]> {
  let summary = "Multiply every token by one matrix";
  let description = [{
    `result[t, n] = sum over i of input[t, i] * weight[n, i]`

    ```mlir
    moe.weight @router : tensor<8x64xbf16>
    func.func @logits(%x: tensor<?x64xbf16>) -> tensor<?x8xf32> {
      %logits = moe.linear %x, @router : tensor<?x64xbf16> -> tensor<?x8xf32>
      return %logits : tensor<?x8xf32>
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$input, FlatSymbolRefAttr:$weight);
  let results = (outs Moe_Tokens:$result);
  let assemblyFormat = [{
    $input `,` $weight attr-dict `:` type($input) `->` type($result)
  }];
}

def Moe_RouteOp
    : Moe_Op<"route", [Pure, Moe_UsesWeights, InferTypeOpAdaptor]> {
  let summary = "Choose each token's experts and their weights";
  let description = [{
    ```
    s       = softmax(z), sigmoid(z) or sqrt(log(1 + exp(z))), for z = logits[t]
    ids[t]  = the top_k experts by s + bias, best first, within the kept groups
    w       = s[ids[t]]
    w       = w / (sum(w) + 1e-20) with normalize, or w / max(sum(w), floor)
    weights[t] = scale * expert_scale[ids[t]] * w
    ```

    The bias affects the choice alone. The lower index wins a tie between
    experts or groups, and NaN ranks below every number, so a token always gets
    `top_k` distinct, valid ids. Without a bias or groups, experts rank by the
    logits themselves, which neither underflow nor saturate.

    `sparse_mixer` is Phi's rule. With `m` the logit of a choice, its `w` is its
    share of a softmax over the experts, less the earlier choices, for which
    `(m - z) / max(|z|, m)` is not above `margin`.

    `given` ids take the place of the choice, and are weighted as if they had
    been chosen. One that is no expert becomes -1, with the weight 0.

    ```mlir
    moe.weight @correction : tensor<16xf32>
    func.func @choose(%logits: tensor<?x16xf32>) -> tensor<?x4xf32> {
      %ids, %weights = moe.route sigmoid %logits top_k 4 bias @correction
          groups <count = 4, keep = 2, score = top2_sum> normalize scale 2.5
          : tensor<?x16xf32>
      return %weights : tensor<?x4xf32>
    }
    ```
  }];
  let arguments = (ins Moe_Scoring:$scoring, Moe_Tokens:$logits,
                       I64Attr:$top_k,
                       OptionalAttr<FlatSymbolRefAttr>:$bias,
                       OptionalAttr<Moe_GroupsAttr>:$groups,
                       UnitAttr:$normalize,
                       OptionalAttr<F32Attr>:$scale,
                       Optional<Moe_Ids>:$given,
                       OptionalAttr<F32Attr>:$floor,
                       OptionalAttr<F32Attr>:$margin,
                       OptionalAttr<FlatSymbolRefAttr>:$expert_scale);
  let results = (outs Moe_Ids:$ids, Moe_F32Tokens:$weights);
  let assemblyFormat = [{
    $scoring $logits `top_k` $top_k
    oilist(`bias` $bias | `groups` custom<Groups>($groups)
           | `normalize` $normalize | `floor` custom<Scale>($floor)
           | `margin` custom<Scale>($margin) | `scale` custom<Scale>($scale)
           | `expert_scale` $expert_scale)
    (`given` $given^)? attr-dict `:` type($logits) (`,` type($given)^)?
  }];
  let hasVerifier = 1;
}

defvar Moe_IdLimit =
    OptionalAttr<ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<2147483647>]>>;

def Moe_DispatchOp : Moe_Op<"dispatch", [Pure]> {
  let summary = "Copy each token to the experts that it chose";
  let description = [{
    `rows[plan.row(t, j)] = tokens[t]`, in the group of expert `ids[t, j]`

    A choice whose id is not one of the groups gets no row. If the ids are a
    `moe.route`'s, each of its experts must have a group, unless `below` leaves
    it out. The order of rows within a group is unspecified, and no result depends on it.

    With `own`, the groups are this rank's experts: those from
    `ep position * groups` on. Ids that are not `below` a limit get no row
    either, which keeps them out of the groups that pad the last ranks.

    ```mlir
    func.func @copy(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$tokens, Moe_GivenIds:$ids, UnitAttr:$own,
                       Moe_IdLimit:$limit);
  let results = (outs Moe_Rows:$rows, Moe_PlanType:$plan);
  let assemblyFormat = [{
    $tokens `by` (`own` $own^)? $ids (`below` $limit^)? attr-dict
    `:` type($tokens) `,` type($ids) `->` qualified(type($rows))
  }];
  let hasVerifier = 1;
}

def Moe_ExpertGemmOp : Moe_Op<"expert_gemm", [Pure, Moe_UsesWeights]> {
  let summary = "A grouped GEMM: multiply each row by its expert's matrix";
  let description = [{
    `result[r, n] = sum over i of rows[r, i] * weight[plan.expert(r), n, i]`

    ```mlir
    moe.weight @up : tensor<8x32x64xbf16>
    func.func @project(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      %u = moe.expert_gemm %rows, @up, %plan
          : !moe.rows<8, 64xbf16> -> !moe.rows<8, 32xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Rows:$rows, FlatSymbolRefAttr:$weight,
                       Moe_PlanType:$plan);
  let results = (outs Moe_Rows:$result);
  let assemblyFormat = [{
    $rows `,` $weight `,` $plan attr-dict `:` qualified(type($rows))
    `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Moe_MapOp : Moe_Op<"map", [Pure, IsolatedFromAbove]> {
  let summary = "Apply a scalar function to every element";
  let description = [{
    `result[r, n] = body(inputs[0][r, n], inputs[1][r, n], ...)`

    Every activation is such a body. It takes and yields f32, and holds
    elementwise `arith` and `math` ops on f32 and i1. Inputs are all tokens, or
    all rows of one plan. An input of width 1 is repeated along the row.

    ```mlir
    func.func @relu_squared(%x: tensor<?x64xbf16>) -> tensor<?x64xbf16> {
      %y = moe.map (%a = %x) : tensor<?x64xbf16> -> tensor<?x64xbf16> {
        %zero = arith.constant 0.0 : f32
        %relu = arith.maximumf %a, %zero : f32
        %square = arith.mulf %relu, %relu : f32
        moe.yield %square
      }
      return %y : tensor<?x64xbf16>
    }
    ```
  }];
  let arguments = (ins Variadic<Moe_TokensOrRows>:$inputs);
  let results = (outs Moe_TokensOrRows:$result);
  let regions = (region SizedRegion<1>:$body);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
  let hasRegionVerifier = 1;
}

def Moe_BroadcastOp : Moe_Op<"broadcast", [Pure, Moe_UsesWeights]> {
  let summary = "Give every token a vector, or every row its expert's";
  let description = [{
    `result[t, n] = weight[n]`, or `result[r, n] = weight[plan.expert(r), n, 0]`

    The operand is any tensor of the same tokens, or a plan. The result is only
    for `moe.map`s, which read the weight in place. This is how a bias is added.

    ```mlir
    moe.weight @bias : tensor<8x64x1xf32>
    func.func @shift(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      %b = moe.broadcast @bias for %plan : !moe.plan -> !moe.rows<8, 64xf32>
      return
    }
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$weight,
                       AnyTypeOf<[Moe_AnyTokens, Moe_PlanType]>:$like);
  let results = (outs Moe_TokensOrRows:$result);
  let assemblyFormat = [{
    $weight `for` $like attr-dict `:` type($like) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Moe_SpreadOp : Moe_Op<"spread", [Pure]> {
  let summary = "Give every row the value of its choice";
  let description = [{
    `result[plan.row(t, j), 0] = values[t, j]`

    The result is only for `moe.map`s. With it, a routing weight can multiply an
    expert's input.

    ```mlir
    func.func @weigh(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>,
                     %w: tensor<?x2xf32>) {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      %each = moe.spread %w, %plan : tensor<?x2xf32> -> !moe.rows<8, 1xf32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$values, Moe_PlanType:$plan);
  let results = (outs Moe_Rows:$result);
  let assemblyFormat = [{
    $values `,` $plan attr-dict `:` type($values) `->` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Moe_MeanSquareOp : Moe_Op<"mean_square", [Pure]> {
  let summary = "The mean of each token's squares, as an RMS norm needs";
  let description = [{
    `result[t, 0] = sum over n of input[t, n]^2 / N`

    ```mlir
    func.func @power(%x: tensor<?x64xbf16>) -> tensor<?x1xf32> {
      %mean = moe.mean_square %x : tensor<?x64xbf16> -> tensor<?x1xf32>
      return %mean : tensor<?x1xf32>
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$input);
  let results = (outs Moe_F32Tokens:$result);
  let assemblyFormat = "$input attr-dict `:` type($input) `->` type($result)";
  let hasVerifier = 1;
}

def Moe_WeightSumOp : Moe_Op<"weight_sum", [Pure]> {
  let summary = "Add up the weights that a token gives to some experts";
  let description = [{
    `result[t, 0] = sum of weights[t, j] over the j with ids[t, j] >= first`

    The token times this is the output of identity experts, which come after
    those that have weights. From 0 on, it is the divisor that normalises.

    ```mlir
    func.func @rest(%ids: tensor<?x2xi32>, %w: tensor<?x2xf32>) {
      %sum = moe.weight_sum %w by %ids from 8
          : tensor<?x2xf32>, tensor<?x2xi32> -> tensor<?x1xf32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_F32Tokens:$weights, Moe_Ids:$ids,
      ConfinedAttr<I64Attr, [IntNonNegative, IntMaxValue<2147483647>]>:$first);
  let results = (outs Moe_F32Tokens:$result);
  let assemblyFormat = [{
    $weights `by` $ids `from` $first attr-dict
    `:` type($weights) `,` type($ids) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Moe_LookupOp : Moe_Op<"lookup", [Pure, Moe_UsesWeights]> {
  let summary = "Take each token's experts from a table";
  let description = [{
    `result[t, j] = weight[keys[t, 0], j]`, or -1 if there is no such row.

    With several keys the table has one column, and
    `result[t, j] = weight[keys[t, j], 0]`. That maps experts to a rank's own.

    ```mlir
    moe.weight @table : tensor<1000x2xi32>
    func.func @hash(%input_ids: tensor<?x1xi32>) {
      %ids = moe.lookup %input_ids, @table : tensor<?x1xi32> -> tensor<?x2xi32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_GivenIds:$keys, FlatSymbolRefAttr:$weight);
  let results = (outs Moe_Ids:$result);
  let assemblyFormat = [{
    $keys `,` $weight attr-dict `:` type($keys) `->` type($result)
  }];
}

def Moe_YieldOp : Moe_Op<"yield", [Pure, Terminator,
    ParentOneOf<["MapOp", "FusedGemmOp", "FusedCombineOp"]>]> {
  let summary = "End a scalar body with its result";
  let arguments = (ins F32:$value);
  let assemblyFormat = "$value attr-dict";
}

def Moe_CombineOp : Moe_Op<"combine", [Pure]> {
  let summary = "Sum each token's expert outputs, weighted by its routing";
  let description = [{
    `result[t] = sum over j of weights[t, j] * rows[plan.row(t, j)]`

    The sum runs in increasing `j`. A choice with no row adds nothing, whatever
    its weight, so a token with none gives zeros. Without weights, all are 1.
    With `apart` nothing is added: the `k` terms stand side by side in a result
    that is `k` times as wide.

    ```mlir
    func.func @mix(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>,
                   %w: tensor<?x2xf32>) -> tensor<?x64xbf16> {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      %y = moe.combine %rows, %w, %plan
          : !moe.rows<8, 64xbf16>, tensor<?x2xf32> -> tensor<?x64xbf16>
      return %y : tensor<?x64xbf16>
    }
    ```
  }];
  let arguments = (ins Moe_Rows:$rows, Optional<Moe_Tokens>:$weights,
                       Moe_PlanType:$plan, UnitAttr:$apart);
  let results = (outs Moe_Tokens:$result);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

#endif // MOE_OPS_TD
