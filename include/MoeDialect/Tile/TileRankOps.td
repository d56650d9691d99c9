//===- TileRankOps.td - What a rank does with the others ---*- tablegen -*-===//

#ifndef TILE_RANK_OPS_TD
#define TILE_RANK_OPS_TD

include "MoeDialect/Tile/TileOps.td"

class Tile_HostOp<string mnemonic, list<Trait> traits = []>
    : Tile_Op<mnemonic, traits # [HasParent<"::mlir::func::FuncOp">]>;

def Tile_RankOp : Tile_HostOp<"rank", [Pure]> {
  let summary = "This rank's number";
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

def Tile_GroupTokensOp : Tile_HostOp<"group_tokens", [Pure]> {
  let summary = "The largest token count of any rank";
  let description = [{
    It is the same on all ranks, so the choice of a variant and the sizes of
    collectives depend on it alone.
  }];
  let results = (outs I32:$result);
  let assemblyFormat = "attr-dict";
}

//===----------------------------------------------------------------------===//
// Collectives
//===----------------------------------------------------------------------===//

class Tile_CollectiveOp<string mnemonic, string what>
    : Tile_HostOp<mnemonic, [AttrSizedOperandSegments]> {
  let summary = what;
  let arguments = (ins Variadic<MemRefRankOf<Tile_Elements, [2]>>:$sources,
                       Variadic<MemRefRankOf<Tile_Elements, [2]>>:$targets,
                       I32:$rows);
  let results = (outs Tile_PendingType:$pending);
  let assemblyFormat = [{
    `(` $sources `)` `to` `(` $targets `)` `rows` $rows attr-dict `:`
    type($sources) `to` type($targets)
  }];
  let hasVerifier = 1;
  let extraClassDefinition = [{
    ::llvm::LogicalResult $cppClass::verify() {
      return verifyCollective(*this, getSources(), getTargets());
    }
  }];
}

def Tile_AllReduceOp : Tile_CollectiveOp<"all_reduce",
    "Start adding `rows` rows over all ranks"> {
  let description = [{
    A collective starts after the kernels before it, and runs beside those that
    follow until its `tile.await`.

    ```mlir
    func.func @sum(%n: i32, %part: memref<?x64xf32>, %out: memref<?x64xf32>) {
      %pending = tile.all_reduce(%part) to (%out) rows %n
          : memref<?x64xf32> to memref<?x64xf32>
      tile.await %pending
      return
    }
    ```
  }];
}
def Tile_AllGatherOp : Tile_CollectiveOp<"all_gather",
    "Start gathering `rows` rows from each rank">;
def Tile_ReduceScatterOp : Tile_CollectiveOp<"reduce_scatter",
    "Start adding over all ranks, which keep `rows` rows each">;
def Tile_AllToAllOp : Tile_CollectiveOp<"all_to_all",
    "Start exchanging `rows` rows with each rank">;
def Tile_SendRowsOp : Tile_CollectiveOp<"send_rows",
    "Start exchanging the rows that `tile.read_counts`, given as `rows`, read">;
def Tile_ReturnRowsOp : Tile_CollectiveOp<"return_rows",
    "Start the exchange of `tile.send_rows` the other way">;

def Tile_AwaitOp : Tile_HostOp<"await"> {
  let summary = "Let later kernels wait for a collective";
  let description = [{
    A chunk of more than its function's `moe.pipelined_above` tokens runs as two
    halves, each with a workspace of its own. At an await that is `yielding`, the
    other half first runs up to its next one. So one half's collective runs
    beside the other's kernels.
  }];
  let arguments = (ins Tile_PendingType:$pending, UnitAttr:$yielding);
  let assemblyFormat = "$pending (`yielding` $yielding^)? attr-dict";
}

def Tile_ReadCountsOp : Tile_HostOp<"read_counts"> {
  let summary = "Make the host wait for the rows to and from each rank";
  let description = [{
    Gives the sum of `incoming`. A function that holds it cannot be captured in
    a CUDA graph.
  }];
  let arguments = (ins StaticShapeMemRefOf<[I32]>:$outgoing,
                       StaticShapeMemRefOf<[I32]>:$incoming);
  let results = (outs I32:$total);
  let assemblyFormat = [{
    $outgoing `,` $incoming attr-dict `:` type($outgoing) `,` type($incoming)
  }];
}

//===----------------------------------------------------------------------===//
// Symmetric memory
//===----------------------------------------------------------------------===//

def Tile_SymmetricBufferOp : Tile_HostOp<"symmetric_buffer", [Pure]> {
  let summary = "Memory that other ranks write to, and that outlives a forward";
  let description = [{
    A part of this rank's symmetric memory, `at` a byte offset once that is
    planned. Equal `number`s are the same place in every variant and on every
    rank. Number 0 is the header that the runtime sets up.

    ```mlir
    func.func @push(%n: i32) {
      %header = tile.symmetric_buffer 0 : memref<64xi32>
      %inbox = tile.symmetric_buffer 1 : memref<2xi32>
      %rank = tile.rank
      tile.kernel "push" {
        tile.for_each %to < %n max 2 {
          %remote = tile.peer %inbox on %to, %header : memref<2xi32>, memref<64xi32>
          tile.store %n, %remote[%rank] : i32, memref<2xi32>[i32]
        }
      }
      return
    }
    ```
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$number,
      OptionalAttr<ConfinedAttr<I64Attr, [IntNonNegative]>>:$offset);
  let results = (outs Tile_StaticBuffer:$result);
  let assemblyFormat = "$number (`at` $offset^)? attr-dict `:` type($result)";
}

defvar Tile_Header = StaticShapeMemRefOf<[I32]>;

def Tile_PeerOp : Tile_Op<"peer", [Pure, AllTypesMatch<["buffer", "result"]>]> {
  let summary = "In a kernel, another rank's copy of a `tile.symmetric_buffer`";
  let arguments = (ins Tile_StaticBuffer:$buffer, I32:$rank,
                       Tile_Header:$header);
  let results = (outs Tile_StaticBuffer:$result);
  let assemblyFormat = [{
    $buffer `on` $rank `,` $header attr-dict `:` type($buffer) `,` type($header)
  }];
}

def Tile_SignalOp : Tile_Op<"signal", [HasParent<"ForEachOp">]> {
  let summary = "Tell all ranks that the earlier phases' writes are done";
  let description = [{
    Stands in a phase of one item. Signals are counted on the device, since a
    replayed graph has the same arguments each time.
  }];
  let arguments = (ins Tile_Header:$header, I32:$rank, Tile_Positive:$ranks);
  let assemblyFormat = [{
    $header `from` $rank `to` $ranks attr-dict `:` type($header)
  }];
  let hasVerifier = 1;
}

def Tile_WaitOp : Tile_Op<"wait", [HasParent<"ForEachOp">]> {
  let summary = "Wait until all ranks have signalled as often as this one";
  let arguments = (ins Tile_Header:$header, Tile_Positive:$ranks);
  let assemblyFormat = "$header `for` $ranks attr-dict `:` type($header)";
  let hasVerifier = 1;
}

#endif // TILE_RANK_OPS_TD
