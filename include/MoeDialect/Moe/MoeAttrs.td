//===- MoeAttrs.td - Attributes of the moe dialect ---------*- tablegen -*-===//

#ifndef MOE_ATTRS_TD
#define MOE_ATTRS_TD

include "MoeDialect/Moe/MoeBase.td"
include "mlir/IR/EnumAttr.td"

class Moe_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::mlir::moe";
}

def Moe_Scoring : Moe_Enum<"Scoring", "how logits become scores", [
  I32EnumAttrCase<"Softmax", 0, "softmax">,
  I32EnumAttrCase<"Sigmoid", 1, "sigmoid">]>;

def Moe_GroupScore : Moe_Enum<"GroupScore", "how a group of experts ranks", [
  I32EnumAttrCase<"Max", 0, "max">,
  I32EnumAttrCase<"Top2Sum", 1, "top2_sum">]>;

def Moe_Unit : Moe_Enum<"MatmulUnit", "the instructions that multiply", [
  I32EnumAttrCase<"Fma", 0, "fma">,
  I32EnumAttrCase<"Wgmma", 1, "wgmma">]>;

def Moe_DeviceKind : Moe_Enum<"DeviceKind", "a kind of device", [
  I32EnumAttrCase<"Cpu", 0, "cpu">,
  I32EnumAttrCase<"Gpu", 1, "gpu">,
  I32EnumAttrCase<"Hopper", 2, "sm_90a">]>;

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
  }];
  let parameters = (ins "int64_t":$count, "int64_t":$keep,
                        EnumParameter<Moe_GroupScore>:$score);
}

def Moe_TargetAttr : Moe_Attr<"Target", "target"> {
  let summary = "The device that schedules are chosen for";
  let description = [{
    `kind` is `cpu`, `sm_90a` (Hopper) or `gpu` (any other NVIDIA GPU).
    `processors` counts multiprocessors on a GPU. `vector_bits` is the width
    of a CPU's vector registers.
  }];
  let parameters = (ins EnumParameter<Moe_DeviceKind>:$kind,
                        DefaultValuedParameter<"int64_t", "1">:$processors,
                        DefaultValuedParameter<"int64_t", "128">:$vector_bits);
  let genVerifyDecl = 1;
}

def Moe_ScheduleAttr : Moe_Attr<"Schedule", "schedule"> {
  let summary = "How a matrix product is cut into work items";
  let description = [{
    | Field | Meaning |
    |---|---|
    | `unit` | `wgmma` for Hopper's tensor cores, `fma` for plain arithmetic |
    | `rows` | The most rows in a work item |
    | `step` | Rows are multiplied in multiples of this (`wgmma`), or this many at a time (`fma`) |
    | `columns` | Weight rows in a work item, over all projections |
    | `splits` | Parts that the sum over K is cut into; a second kernel adds them |
    | `depth` | `wgmma`: values of K in one stage of the ring |
    | `stages` | `wgmma`: stages in the ring |
    | `consumers` | `wgmma`: warpgroups that share the columns |
  }];
  let parameters = (ins EnumParameter<Moe_Unit>:$unit, "int64_t":$rows,
                        "int64_t":$step, "int64_t":$columns,
                        DefaultValuedParameter<"int64_t", "1">:$splits,
                        DefaultValuedParameter<"int64_t", "1">:$depth,
                        DefaultValuedParameter<"int64_t", "1">:$stages,
                        DefaultValuedParameter<"int64_t", "1">:$consumers);
  let genVerifyDecl = 1;
}

def Moe_LayoutAttr : Moe_Attr<"Layout", "layout"> {
  let summary = "The order of packed weights in memory";
  let description = [{
    The rows of the projections alternate in runs of `interleave`. The result
    is cut into blocks of `rows` by `depth`, padded with zeros, and stored as
    `[slot, panel, block, rows, depth]`: a panel is all blocks of the same rows.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$depth,
                        "int64_t":$interleave);
  let genVerifyDecl = 1;
}

#endif // MOE_ATTRS_TD
