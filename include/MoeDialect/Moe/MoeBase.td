//===- MoeBase.td - The moe dialect and its types ----------*- tablegen -*-===//

#ifndef MOE_BASE_TD
#define MOE_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Moe_Dialect : Dialect {
  let name = "moe";
  let cppNamespace = "::mlir::moe";
  let summary = "A Mixture-of-Experts layer, stated once";
  let description = [{
    A layer is a function from `tensor<?xHxT>` to `tensor<?xNxT>`, and may have
    further arguments and results, also of i32, each with a `moe.name`. Ids that
    it is given may be i64; those beyond the range of i32 are no expert's. The `?` is
    the token count, which the host knows at each call. Only the ops that move
    tokens between ranks change it. Counts known only to the device never
    appear in a shape; they hide inside `!moe.rows`.

    All arithmetic is in f32. A result's element type is the least precision
    it is kept in: fusion may skip the rounding, and nothing adds one.

    | Attribute | On | Meaning |
    |---|---|---|
    | `moe.version` | module | Version of this format; 1 when absent |
    | `moe.max_tokens` | function | The largest token count it is called with |
    | `moe.pipelined_above` | function | A chunk of more tokens runs as two halves, which take turns at a `tile.await` that is yielding |
    | `moe.name` | argument, result | The tensor's name in files; by default the first are `hidden_states` and `output` |
    | `moe.result` | argument | Marks the buffers of a host function that hold results |
    | `moe.mesh` | module | The ranks that it is sharded over |
    | `moe.dispatcher` | function | For reports: what its kernels were made from |
    | `moe.target` | module | The device that it is scheduled for |
    | `moe.task` | function | Marks a host function that does `pack` or `unpack` weights |
    | `moe.workspace_bytes` | function | Scratch memory that a call needs |
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let hasOperationAttrVerify = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect"];
  let discardableAttrs = (ins "::mlir::IntegerAttr":$version,
                              "::mlir::IntegerAttr":$max_tokens,
                              "::mlir::IntegerAttr":$pipelined_above,
                              "::mlir::IntegerAttr":$workspace_bytes,
                              "::mlir::StringAttr":$dispatcher,
                              "::mlir::StringAttr":$task);
}

class Moe_Op<string mnemonic, list<Trait> traits = []>
    : Op<Moe_Dialect, mnemonic, traits>;

def Moe_RowsType : TypeDef<Moe_Dialect, "Rows"> {
  let mnemonic = "rows";
  let summary = "rows grouped by expert";
  let description = [{
    `!moe.rows<8, 64xbf16>` holds rows of 64 values in 8 ragged groups, one
    for each expert. It is not a tensor, so nothing can ask for its length and
    make the host wait for the device.
  }];
  let parameters = (ins "int64_t":$numGroups, "int64_t":$width,
                        "::mlir::Type":$elementType);
  let extraClassDeclaration = [{
    RowsType withGroups(int64_t numGroups) const {
      return get(getContext(), numGroups, getWidth(), getElementType());
    }
  }];
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
}

def Moe_PlanType : TypeDef<Moe_Dialect, "Plan"> {
  let mnemonic = "plan";
  let summary = "a grouping of choices into rows";
  let description = [{
    Says which row holds each choice of each token. Every `!moe.rows` value
    belongs to exactly one plan, and ops verify that they are given that one.
  }];
}

def Moe_Float : AnyTypeOf<[BF16, F16, F32]>;

class Moe_TokensOf<list<Type> elements, string what>
    : RankedTensorOf<elements, [CPred<"::mlir::moe::hasTokenShape($_self)">],
                     "a ?xN tensor"> {
  let summary = "a ?xN tensor of " # what;
}

def Moe_Tokens : Moe_TokensOf<[Moe_Float], "bf16, f16 or f32">;
def Moe_F32Tokens : Moe_TokensOf<[F32], "f32">;
def Moe_Ids : Moe_TokensOf<[I32], "i32">;
def Moe_GivenIds : Moe_TokensOf<[I32, I64], "i32 or i64">;
def Moe_AnyTokens : Moe_TokensOf<[Moe_Float, I32], "bf16, f16, f32 or i32">;
def Moe_QuantisedTokens : Moe_TokensOf<[F8E4M3FN, I8], "f8E4M3FN or i8">;

class Moe_RowsOf<string test, string summary>
    : Type<And<[Moe_RowsType.predicate,
                CPred<test # "(::mlir::moe::getElementType($_self))">]>,
           summary, "::mlir::moe::RowsType">;
def Moe_Rows
    : Moe_RowsOf<"!::mlir::moe::isQuantisedType", "rows grouped by expert">;
def Moe_QuantisedRows
    : Moe_RowsOf<"::mlir::moe::isQuantisedType", "rows of f8E4M3FN or i8">;

def Moe_TokensOrRows : AnyTypeOf<[Moe_Tokens, Moe_Rows]>;
def Moe_Quantised : AnyTypeOf<[Moe_QuantisedTokens, Moe_QuantisedRows]>;

#endif // MOE_BASE_TD
