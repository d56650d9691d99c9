//===- MoeAttrs.td - Attributes of the moe dialect ---------*- tablegen -*-===//

#ifndef MOE_ATTRS_TD
#define MOE_ATTRS_TD

include "MoeDialect/Moe/GemmSchedule.td"
include "MoeDialect/Moe/MoeBase.td"
include "mlir/IR/EnumAttr.td"

class Moe_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::mlir::moe";
}

def Moe_Scoring : Moe_Enum<"Scoring", "how logits become scores", [
  I32EnumAttrCase<"Softmax", 0, "softmax">,
  I32EnumAttrCase<"Sigmoid", 1, "sigmoid">,
  I32EnumAttrCase<"SqrtSoftplus", 2, "sqrt_softplus">,
  I32EnumAttrCase<"SparseMixer", 3, "sparse_mixer">]>;

def Moe_GroupScore : Moe_Enum<"GroupScore", "how a group of experts ranks", [
  I32EnumAttrCase<"Max", 0, "max">,
  I32EnumAttrCase<"Top2Sum", 1, "top2_sum">,
  I32EnumAttrCase<"OneEach", 2, "one_each">]>;

def Moe_CpuUnit : Moe_Enum<"CpuUnit", "a CPU's instructions for a GEMM", [
  I32EnumAttrCase<"Simd", 0, "simd">,
  I32EnumAttrCase<"Dot", 1, "dot">,
  I32EnumAttrCase<"Amx", 2, "amx">]>;

def Moe_TokenLayout : Moe_Enum<"TokenLayout", "how tokens reach the ranks", [
  I32EnumAttrCase<"Replicated", 0, "replicated">,
  I32EnumAttrCase<"Split", 1, "split">]>;

def Moe_Axis : Moe_Enum<"Axis", "ranks that share something out", [
  I32EnumAttrCase<"None", 0, "none">,
  I32EnumAttrCase<"Ep", 1, "ep">,
  I32EnumAttrCase<"Tp", 2, "tp">,
  I32EnumAttrCase<"All", 3, "all">]>;

def Moe_Dispatcher : Moe_Enum<"Dispatcher", "how tokens reach their experts", [
  I32EnumAttrCase<"AllGather", 0, "all_gather">,
  I32EnumAttrCase<"AllToAll", 1, "all_to_all">,
  I32EnumAttrCase<"LowLatency", 2, "low_latency">]>;

/// An enumeration that has a table in MoeTarget.
class Moe_TableParameter<string type>
    : AttrParameter<"::moert::" # type, ""> {
  let parser = "::mlir::moe::parseTableName<::moert::" # type # ">($_parser)";
  let printer = "$_printer << ::moert::getName($_self)";
}

def Moe_ScaleRuleParameter : Moe_TableParameter<"ScaleRule"> {
  let defaultValue = "::moert::ScaleRule::Peak";
}

def Moe_ArchParameter : AttrParameter<"::mlir::moe::ArchRef", ""> {
  let parser = "::mlir::moe::parseArch($_parser)";
  let printer = [{$_printer << ($_self ? $_self->name : "cpu")}];
}

class DefaultValuedEnumParameter<EnumInfo info, string value>
    : EnumParameter<info> {
  let defaultValue = value;
}

class Moe_Attr<string name, string attrMnemonic> : AttrDef<Moe_Dialect, name> {
  let mnemonic = attrMnemonic;
  let assemblyFormat = "`<` struct(params) `>`";
}

def Moe_GroupsAttr : Moe_Attr<"Groups", "groups"> {
  let summary = "Limits routing to the best groups of experts";
  let description = [{
    The experts form `count` consecutive groups of equal size. Only experts of
    the `keep` best groups can be chosen. A group ranks by the largest ranking
    value in it (`max`) or by the sum of the two largest (`top2_sum`).
    With `one_each` it ranks as with `max`, and gives at most one choice; if
    `top_k` and `keep` equal `count`, that is MoGE.
  }];
  let parameters = (ins "int64_t":$count, "int64_t":$keep,
                        EnumParameter<Moe_GroupScore>:$score);
}

def Moe_QuantAttr : Moe_Attr<"Quant", "quant"> {
  let summary = "How a matrix is quantised";
  let description = [{
    `weight[n, j] = (value[n, j] - zero[n, g]) * scale[n, g]`,
    for `g = j / group`

    | Field | Meaning |
    |---|---|
    | `codes` | The quantised values: `e4m3`, `int8`, `int4` (from 0 to 15) or `e2m1` |
    | `scales` | Their type: bf16, f16, f32, f8E8M0FNU or f8E4M3FN. The last makes `e2m1` NVFP4: each row then has a second scale, of f32 |
    | `group` | The columns that share a scale; 0 for all |
    | `rows` | The rows that share their scales |
    | `zeros` | Integers have zero points of their own, in place of 8 for `int4` and 0 for `int8` |
    | `indexed` | Act-order: a table (`g_idx`) gives each column's `g` |
  }];
  let parameters = (ins Moe_TableParameter<"Codec">:$codes, "::mlir::Type":$scales,
                        DefaultValuedParameter<"int64_t", "0">:$group,
                        DefaultValuedParameter<"int64_t", "1">:$rows,
                        DefaultValuedParameter<"bool", "false">:$zeros,
                        DefaultValuedParameter<"bool", "false">:$indexed);
  let builders = [AttrBuilder<(ins "const ::moert::WeightFormat &":$format)>];
  let extraClassDeclaration = [{
    const ::moert::CodecSpec &getCodec() const {
      return ::moert::getSpec(getCodes());
    }    bool isActOrder() const { return getIndexed(); }
    /// Without `inputs`, which the weight states apart.
    ::moert::WeightFormat getValue() const;
  }];
  let genVerifyDecl = 1;
}

def Moe_ScalingAttr : Moe_Attr<"Scaling", "scaling"> {
  let summary = "How activations are quantised";
  let description = [{
    Each `group` of a row's values, or at 0 the whole row, is divided by a scale
    and rounded to `e4m3` or `int8`, saturating. A `peak` scale takes the
    largest magnitude to 448 or 127, and `power_of_two` rounds that scale up. A
    group that is not finite gets a scale that is not.

    A `static` scale is the checkpoint's `input_scale`. A row takes its own
    expert's. A token is rounded once for all of its experts, so it takes its
    `peak` scale, kept between the least and the largest of theirs.
  }];
  let parameters = (ins Moe_TableParameter<"Codec">:$codes,
                        DefaultValuedParameter<"int64_t", "0">:$group,
                        Moe_ScaleRuleParameter:$scale);
  let extraClassDeclaration = [{
    /// f8E4M3FN or i8.
    ::mlir::Type getElementType() const;
  }];
  let genVerifyDecl = 1;
}

def Moe_MeshAttr : Moe_Attr<"Mesh", "mesh"> {
  let summary = "The ranks that a layer is sharded over";
  let description = [{
    There are `ep * tp` ranks. Rank `r` has the position `r / tp` on the axis
    `ep`, `r % tp` on `tp`, and `r` on `all`. With `replicated` tokens every
    rank is given the same batch; with `split` ones each has its own, of any
    size.
  }];
  let parameters = (ins "int64_t":$ep, "int64_t":$tp,
                        EnumParameter<Moe_TokenLayout>:$tokens);
  let extraClassDeclaration = [{
    int64_t getNumRanks() const { return getEp() * getTp(); }
    int64_t getSize(Axis axis) const;
  }];
  let genVerifyDecl = 1;
}

def Moe_ShardAttr : AttrDef<Moe_Dialect, "Shard"> {
  let mnemonic = "shard";
  let summary = "Which part of a weight a rank holds";
  let description = [{
    Gives each dimension an axis, and its size in the checkpoint. The rank at
    position `p` holds the `n` indices from `p * n` on, where `n` is the size in
    the weight's type.

    Past the end of the last dimension of a matrix lie zeros, which add nothing
    to a GEMM. Past the end of its rows the last one repeats, so that an
    activation sees no value that the whole layer would not give it.
  }];
  let parameters = (ins ArrayRefParameter<"Axis">:$axes,
                        ArrayRefParameter<"int64_t">:$whole);
  let assemblyFormat = "`<` `[` $axes `]` `of` ` ` `[` $whole `]` `>`";
}

def Moe_TargetAttr : Moe_Attr<"Target", "target"> {
  let summary = "The device that schedules are chosen for";
  let description = [{
    `arch` is `cpu`, or names a row of the table of GPU targets, such as `sm_90a`.
    `processors` counts multiprocessors on a GPU. `vector_bits` is the width
    of a CPU's vector registers, and `unit` its best one for bf16: `simd`, `dot`
    or `amx`.

    `device` names the GPU's row in the same table, if that is not the usual one
    of `arch`. For a GPU that has no row, it names a like one, and `mhz`,
    `memory_gbps` and `l2_bytes` give its own peaks.
  }];
  let parameters = (ins Moe_ArchParameter:$arch,
                        DefaultValuedParameter<"int64_t", "1">:$processors,
                        DefaultValuedParameter<"int64_t", "128">:$vector_bits,
                        DefaultValuedEnumParameter<Moe_CpuUnit, "CpuUnit::Simd">:$unit,
                        StringRefParameter<"", [{""}]>:$device,
                        DefaultValuedParameter<"int64_t", "0">:$mhz,
                        DefaultValuedParameter<"int64_t", "0">:$memory_gbps,
                        DefaultValuedParameter<"int64_t", "0">:$l2_bytes);
  let extraClassDeclaration = [{
    /// What the cost model knows of a GPU.
    ::moert::GpuDevice describeGpu() const;
    bool isGpu() const { return getArch() != nullptr; }
    bool has(::moert::GpuFeature feature) const {
      return isGpu() && getArch()->has(feature);
    }
  }];
  let genVerifyDecl = 1;
}

def Moe_LayoutAttr : Moe_Attr<"Layout", "layout"> {
  let summary = "The order of packed weights in memory";
  let description = [{
    The rows of the projections alternate in runs of `interleave`. The result
    is cut into blocks of `rows` by `depth`, padded with zeros, and stored as
    `[slot, panel, block, rows, depth]`: a panel is all blocks of the same rows.

    Quantised weights have several planes, in which `g` counts groups:

    | Plane | Shape | Holds |
    |---|---|---|
    | `values` | As above, with the depth counted in words | The quantised values |
    | `scales`, `zeros` | `[slot, panel, g, rows / scale_rows]` | |
    | `groups` | `[slot, projection, column]` | With act-order, each column's `g` |
    | `row_scales` | `[slot, projection, row]` | The scales, if a row has just one |
    | `second_scales` | `[slot, projection, row]` | Those of f32 that go with scales of e4m3 |
    | `slot_input_scales` | `[slot]` | The static scale of each expert's rows |
    | `input_scale`, `least_input_scale` | `[1]` | The largest and the least static scale of all experts |

    With a `fragment` of 2 or 4, a block's values lie in the order in which the
    threads of an MMA dequantise them into registers of that many values. With 4,
    exponents of `e2m1` values have one more `g`: the largest of each row's groups
    that are not all zeros.

    `compressed` blocks hold 64 by 64 values of bf16 exactly, in 49 lines of 32
    words. What does not fit there is in the plane `escapes`, as records of one
    line. That plane is `[slot, record, word]` for repacked weights. All loaded
    or compact weights share one, as `[1, record, word]`.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$depth,
                        "int64_t":$interleave,
                        DefaultValuedParameter<"int64_t", "0">:$fragment,
                        DefaultValuedParameter<"int64_t", "1">:$scale_rows,
                        DefaultValuedParameter<"bool", "false">:$compressed);
  let builders = [AttrBuilder<(ins "const ::moert::WeightLayout &":$layout), [{
    return $_get($_ctxt, layout.rows, layout.depth, layout.interleave,
                 layout.fragment, layout.scaleRows, layout.isCompressed);
  }]>];
  let extraClassDeclaration = [{
    ::moert::WeightLayout getValue() const {
      return {getRows(), getDepth(), getInterleave(), getFragment(),
              getScaleRows(), getCompressed()};
    }
  }];
  let genVerifyDecl = 1;
}

def Moe_PlaneAttr : AttrDef<Moe_Dialect, "Plane"> {
  let mnemonic = "plane";
  let summary = "One buffer of a packed weight";
  let description = "`#moe.layout` lists the planes.";
  let parameters = (ins Moe_TableParameter<"Plane">:$value);
  let assemblyFormat = "`<` $value `>`";
  let returnType = "::moert::Plane";
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall = "::mlir::moe::PlaneAttr::get($_builder.getContext(), $0)";
}

class Moe_Count<string value> : DefaultValuedParameter<"int64_t", value>;

def Moe_PlaneParameter : Moe_TableParameter<"Plane"> {
  let defaultValue = "::moert::Plane::Values";
}

def Moe_ViewAttr : Moe_Attr<"View", "view"> {
  let summary = "Where a parameter has one plane of a weight";
  let description = [{
    ```
    row     = first_row + n * row_step
    element = e * expert_stride + row / rows * row_stride
            + j / columns * column_stride
    ```

    That element of the parameter holds the plane's number for expert `e`, row
    `n` and column `j`. The columns of `scales` and `zeros` are groups, of which
    the parameter may have only `width`. A vector has rows alone.

    The `rows` of a block share one scale. Values and zero points that share an
    element have 4 bits each, lowest first; if they are `shuffled`, the even ones
    come before the odd ones. `addend` is added to such an element first.
  }];
  let parameters = (ins "::mlir::FlatSymbolRefAttr":$of, Moe_PlaneParameter:$plane,
                        Moe_Count<"0">:$expert_stride, Moe_Count<"0">:$row_stride,
                        Moe_Count<"0">:$column_stride, Moe_Count<"0">:$first_row,
                        Moe_Count<"1">:$row_step, Moe_Count<"1">:$rows,
                        Moe_Count<"1">:$columns, Moe_Count<"0">:$width,
                        DefaultValuedParameter<"bool", "false">:$shuffled,
                        Moe_Count<"0">:$addend);
  let extraClassDeclaration = [{
    /// The numbers that lie side by side in one element.
    int64_t getPack() const {
      return getPlane() == Plane::Values || getPlane() == Plane::Zeros
                 ? getRows() * getColumns() : 1;
    }
    ViewAttr withFirstRow(int64_t row) const;
  }];
  let genVerifyDecl = 1;
}

#endif // MOE_ATTRS_TD
