//===- MoeOps.td - The ops that a layer is written in ------*- tablegen -*-===//

#ifndef MOE_OPS_TD
#define MOE_OPS_TD

include "MoeDialect/Moe/MoeAttrs.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar Moe_UsesWeights = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Moe_WeightOp : Moe_Op<"weight", [Symbol, HasParent<"::mlir::ModuleOp">]> {
  let summary = "Declare a weight and where a checkpoint keeps it";
  let description = [{
    A weight holds a recipe, never data. It is a vector `[N]`, a matrix
    `[N, K]` or a matrix for each expert `[E, N, K]`; matrices are
    `[out, in]`. Stored values are converted to the element type on loading.

    `from` names the checkpoint's tensor and defaults to the weight's own
    name. With `{e}` in it, each expert has a tensor of its own. With
    `part p of n` the tensor stacks `n` matrices by rows, and this is the
    `p`-th, counted from 0. With `shard`, the type is that of one rank's part.

    ```mlir
    moe.weight @router : tensor<8x64xbf16>
    moe.weight @down : tensor<8x64x32xbf16> from "experts.{e}.down_proj.weight"
    moe.weight @up : tensor<8x32x64xbf16> from "experts.gate_up_proj" part 1 of 2
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       TypeAttrOf<StaticShapeTensorOf<[Moe_Float]>>:$type,
                       OptionalAttr<StrAttr>:$source,
                       OptionalAttr<I64Attr>:$part,
                       OptionalAttr<I64Attr>:$parts,
                       OptionalAttr<Moe_ShardAttr>:$shard);
  let assemblyFormat = [{
    $sym_name `:` $type (`from` $source^)? (`part` $part^ `of` $parts)?
    (`shard` $shard^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The name of the checkpoint's tensor, possibly holding `{e}`.
    ::llvm::StringRef getSourceName() {
      return getSource().value_or(getSymName());
    }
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
    s       = softmax(logits[t]) or sigmoid(logits[t])
    ids[t]  = the top_k experts by s + bias, best first, within the kept groups
    w       = s[ids[t]]
    weights[t] = scale * (w / (sum(w) + 1e-20) if normalize, else w)
    ```

    The bias affects the choice alone. The lower index wins a tie between
    experts or groups, and NaN ranks below every number, so a token always gets
    `top_k` distinct, valid ids. Softmax without a bias or groups ranks by the
    logits themselves, which do not underflow.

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
  let arguments = (ins Moe_Scoring:$scoring, Moe_F32Tokens:$logits,
                       I64Attr:$top_k,
                       OptionalAttr<FlatSymbolRefAttr>:$bias,
                       OptionalAttr<Moe_GroupsAttr>:$groups,
                       UnitAttr:$normalize,
                       OptionalAttr<F32Attr>:$scale);
  let results = (outs Moe_Ids:$ids, Moe_F32Tokens:$weights);
  let assemblyFormat = [{
    $scoring $logits `top_k` $top_k
    oilist(`bias` $bias | `groups` custom<Groups>($groups)
           | `normalize` $normalize | `scale` custom<Scale>($scale))
    attr-dict `:` type($logits)
  }];
  let hasVerifier = 1;
}

def Moe_DispatchOp : Moe_Op<"dispatch", [Pure]> {
  let summary = "Copy each token to the experts that it chose";
  let description = [{
    `rows[plan.row(t, j)] = tokens[t]`, in the group of expert `ids[t, j]`

    A choice whose id is not one of the groups gets no row. The order of rows
    within a group is unspecified, and no result depends on it. With `own`, the
    groups are this rank's experts: those from `ep position * groups` on.

    ```mlir
    func.func @copy(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
      %rows, %plan = moe.dispatch %x by %ids
          : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<8, 64xbf16>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$tokens, Moe_Ids:$ids, UnitAttr:$own);
  let results = (outs Moe_RowsType:$rows, Moe_PlanType:$plan);
  let assemblyFormat = [{
    $tokens `by` (`own` $own^)? $ids attr-dict `:` type($tokens) `,` type($ids)
    `->` qualified(type($rows))
  }];
  let hasVerifier = 1;
}

def Moe_ExpertGemmOp : Moe_Op<"expert_gemm", [Pure, Moe_UsesWeights]> {
  let summary = "Multiply each row by its expert's matrix";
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
  let arguments = (ins Moe_RowsType:$rows, FlatSymbolRefAttr:$weight,
                       Moe_PlanType:$plan);
  let results = (outs Moe_RowsType:$result);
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
  let arguments = (ins Moe_RowsType:$rows, Optional<Moe_F32Tokens>:$weights,
                       Moe_PlanType:$plan);
  let results = (outs Moe_Tokens:$result);
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

#endif // MOE_OPS_TD
