//===- MoeShardedOps.td - The ops that join ranks ----------*- tablegen -*-===//

#ifndef MOE_SHARDED_OPS_TD
#define MOE_SHARDED_OPS_TD

include "MoeDialect/Moe/MoeOps.td"

// Every rank must run these in the same order, so they are not pure.
class Moe_CollectiveOp<string mnemonic, list<Trait> traits = []>
    : Moe_Op<mnemonic, traits # [MemoryEffects<[MemWrite]>]>;

def Moe_AllReduceOp
    : Moe_CollectiveOp<"all_reduce", [SameOperandsAndResultType]> {
  let summary = "Add the ranks' partial sums";
  let description = [{
    `result[t, n] = sum over ranks of input[t, n]`

    With `peer_memory`, a forward of at most `up_to` tokens writes each rank's
    part straight to all ranks, which add the parts in the order of the ranks.
    With `ordered`, longer ones get the same bits, from an all-to-all and an
    all-gather. Otherwise NCCL chooses the order.

    ```mlir
    func.func @total(%part: tensor<?x64xbf16>) -> tensor<?x64xbf16> {
      %y = moe.all_reduce %part peer_memory up_to 8 : tensor<?x64xbf16>
      return %y : tensor<?x64xbf16>
    }
    ```
  }];
  let arguments = (ins Moe_Tokens:$input,
      OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$peer_limit,
      UnitAttr:$ordered);
  let results = (outs Moe_Tokens:$result);
  let assemblyFormat = [{
    $input (`peer_memory` `up_to` $peer_limit^)? (`ordered` $ordered^)?
    attr-dict `:` type($input)
  }];
  let extraClassDeclaration = [{
    bool usesPeerMemoryFor(int64_t numTokens) {
      return numTokens <= static_cast<int64_t>(getPeerLimit().value_or(0));
    }
    /// Whether our own kernels add the parts of so many tokens.
    bool addsInOrder(int64_t numTokens) {
      return getOrdered() || usesPeerMemoryFor(numTokens);
    }
  }];
}

def Moe_OnceOp : Moe_Op<"once", [Pure]> {
  let summary = "A term that a sum over ranks must hold only once";
  let description = [{
    In a scalar body: `value` at position 0 of the axis, and 0 elsewhere.

    ```mlir
    func.func @residual(%part: tensor<?x64xf32>, %x: tensor<?x64xf32>) {
      %y = moe.map (%a = %part, %b = %x)
          : tensor<?x64xf32>, tensor<?x64xf32> -> tensor<?x64xf32> {
        %single = moe.once all %b
        %sum = arith.addf %a, %single : f32
        moe.yield %sum
      }
      return
    }
    ```
  }];
  let arguments = (ins Moe_Axis:$axis, F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$axis $value attr-dict";
}

def Moe_PlaceOp : Moe_Op<"place", [SameOperandsAndResultType, Moe_UsesWeights,
                                   MemoryEffects<[MemWrite]>]> {
  let summary = "Turn experts into the slots that hold them, and count them";
  let description = [{
    Row `e` of `replicas` holds the number `n` of the expert's slots, and then
    those. Token `t` takes the one at `t % n`, counted on from the rank if ranks
    have different tokens. Each choice adds 1 to `loads[e]`, on one rank. An id
    that is no expert becomes -1.

    ```mlir
    moe.weight @replicas : tensor<8x4xi32> state
    moe.weight @loads : tensor<8xi32> state
    func.func @find(%ids: tensor<?x2xi32>) {
      %slots = moe.place %ids, @replicas, @loads : tensor<?x2xi32>
      return
    }
    ```
  }];
  let arguments = (ins Moe_Ids:$ids, FlatSymbolRefAttr:$replicas,
                       FlatSymbolRefAttr:$loads);
  let results = (outs Moe_Ids:$slots);
  let assemblyFormat = "$ids `,` $replicas `,` $loads attr-dict `:` type($ids)";
}

def Moe_SplitOp : Moe_Op<"split", [Pure, SameOperandsAndResultType]> {
  let summary = "Take this rank's share of replicated tokens";
  let description = [{
    With `n = ceil(tokens / ranks)`, the tokens from `rank * n` on: `n` of them,
    or as many as are left.

    ```mlir
    func.func @there_and_back(%x: tensor<?x64xbf16>) -> tensor<?x64xbf16> {
      %share = moe.split %x : tensor<?x64xbf16>
      %y = moe.join %share : tensor<?x64xbf16>
      return %y : tensor<?x64xbf16>
    }
    ```
  }];
  let arguments = (ins Moe_AnyTokens:$input);
  let results = (outs Moe_AnyTokens:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Moe_JoinOp : Moe_CollectiveOp<"join", [SameOperandsAndResultType]> {
  let summary = "Give every rank all shares; the inverse of `moe.split`";
  let arguments = (ins Moe_AnyTokens:$input);
  let results = (outs Moe_AnyTokens:$result);
  let assemblyFormat = "$input attr-dict `:` type($input)";
}

def Moe_Payload : AnyTypeOf<[Moe_AnyTokens, Moe_QuantisedTokens]>;

def Moe_SendOp : Moe_CollectiveOp<"send", [InferTypeOpAdaptor]> {
  let summary = "Take tokens to the ranks that hold their experts";
  let description = [{
    Each `ep` position holds `slots` experts. A token goes once to every rank
    that holds one of its `ids`, with those ids and its row of each payload. The
    results are what arrives, in an unspecified order. Among it may be tokens
    that chose none of this rank's experts; their payload is undefined. `trip`
    is a plan whose groups are the ranks.

    | Dispatcher | Out | Back |
    |---|---|---|
    | `all_gather` | Every token to every rank | A reduce-scatter |
    | `all_to_all` | Counts, which the host reads; then just the rows needed | Those rows |
    | `low_latency` | A fixed place for every token on every rank | The same |

    With `peer_memory`, the kernels of `low_latency` write straight to the other
    ranks. Of several dispatchers, a forward takes the first whose `up_to` is at
    least the largest token count of any rank.

    ```mlir
    module attributes {moe.mesh = #moe.mesh<ep = 2, tp = 1, tokens = split>} {
      func.func @echo(%x: tensor<?x64xbf16>, %ids: tensor<?x2xi32>) {
        %trip, %in:2 = moe.send low_latency up_to 128, all_to_all %ids, %x
            slots 4 : tensor<?x2xi32>, tensor<?x64xbf16>
        %rows, %plan = moe.dispatch %in#1 by own %in#0
            : tensor<?x64xbf16>, tensor<?x2xi32> -> !moe.rows<4, 64xbf16>
        %part = moe.combine %rows, %plan
            : !moe.rows<4, 64xbf16> -> tensor<?x64xbf16>
        %back = moe.reply %part, %trip
            : tensor<?x64xbf16> -> !moe.rows<2, 64xbf16>
        %y = moe.combine %back, %trip
            : !moe.rows<2, 64xbf16> -> tensor<?x64xbf16>
        return
      }
    }
    ```
  }];
  let arguments = (ins Moe_Ids:$ids, Variadic<Moe_Payload>:$payload,
                       DenseI32ArrayAttr:$dispatchers,
                       DenseI64ArrayAttr:$limits,
                       ConfinedAttr<I64Attr, [IntPositive]>:$slots,
                       UnitAttr:$peer_memory);
  let results = (outs Moe_PlanType:$trip, Variadic<Moe_Payload>:$received);
  let assemblyFormat = [{
    custom<Dispatchers>($dispatchers, $limits) $ids `,` $payload `slots` $slots
    (`peer_memory` $peer_memory^)? attr-dict `:` type($ids) `,` type($payload)
  }];
  let extraClassDeclaration = [{
    /// The dispatcher for ranks that have at most `numTokens` tokens each.
    Dispatcher getDispatcherFor(int64_t numTokens);
    void select(::llvm::ArrayRef<Dispatcher> dispatchers,
                ::llvm::ArrayRef<int64_t> limits = {});
  }];
  let hasVerifier = 1;
}

def Moe_ReplyOp : Moe_CollectiveOp<"reply"> {
  let summary = "Take each rank's sums back to where their tokens came from";
  let description = [{
    `partial` is a `moe.combine` over what a `moe.send` brought. The result has
    rows in that op's trip, which a `moe.combine` adds in the order of the
    ranks.
  }];
  let arguments = (ins Moe_Tokens:$partial, Moe_PlanType:$trip);
  let results = (outs Moe_Rows:$rows);
  let assemblyFormat = [{
    $partial `,` $trip attr-dict `:` type($partial) `->` qualified(type($rows))
  }];
  let hasVerifier = 1;
}

#endif // MOE_SHARDED_OPS_TD
