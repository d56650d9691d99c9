//===- Moe.h - The moe dialect ----------------------------------*- C++ -*-===//

#ifndef MOEDIALECT_MOE_MOE_H
#define MOEDIALECT_MOE_MOE_H

#include "MoeDialect/Moe/GemmSchedule.h"
#include "MoeTarget/GpuSpec.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace mlir::moe {

using moert::Codec;
using moert::CodecSpec;
using moert::GpuFeature;
using moert::Plane;
using moert::ScaleRule;

/// A row of the table of GPU targets; null for a CPU.
using ArchRef = const moert::GpuArch *;

/// The newest value of `moe.version` that this build reads.
constexpr int64_t kIrVersion = 1;

/// The largest width, and the largest number of experts, that types accept.
constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxExperts = 1 << 14;
constexpr int64_t kMaxRanks = 1 << 10;
/// The most choices in one chunk, and so also the most tokens.
constexpr int64_t kMaxChoices = 1 << 30;

/// Whether `type` is a tensor `?xN` with N between 1 and `kMaxWidth`.
bool hasTokenShape(Type type);

/// The width and the element type of a token tensor or of `!moe.rows`.
int64_t getWidth(Type type);
Type getElementType(Type type);
/// The size of one token or row of `value`.
int64_t getRowBytes(Value value);

/// Tokens if `type` is, and else rows in its groups.
Type makeLike(Type type, int64_t width, Type element);

/// Whether it is f8E4M3FN or i8, which quantised activations have.
bool isQuantisedType(Type element);

/// The scales in a row of `width` values; a `group` of 0 is the whole row.
int64_t countGroups(int64_t width, int64_t group);

} // namespace mlir::moe

#include "MoeDialect/Moe/MoeDialect.h.inc"
#include "MoeDialect/Moe/MoeEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "MoeDialect/Moe/MoeAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "MoeDialect/Moe/MoeTypes.h.inc"

#define GET_OP_CLASSES
#include "MoeDialect/Moe/MoeOps.h.inc"

namespace mlir::moe {

/// The plan that `rows` belongs to; null for tokens and for block arguments.
Value getPlanOf(Value rows);

/// The sizes of a plan, read off the op that made it.
struct PlanShape {
  int64_t numGroups;
  int64_t topK;
  /// The part of all choices that can fall on these groups.
  double share = 1;
};
std::optional<PlanShape> getPlanShape(Value plan);

/// A GEMM's result, or the quantised values that it is rounded to.
struct SpentRows {
  FusedGemmOp gemm;
  Value rows;
};
/// The rows that lead to `op` alone, the last first. Each belongs to one token,
/// whose sum is the end of its use. Empty unless `op` is a kernel of its own.
SmallVector<SpentRows> listSpentRows(FusedCombineOp op);

/// Whose tokens a value has: those that the function is given, this rank's
/// share of them, or those that a `moe.send` brings.
enum class Domain : uint8_t { Given, Share, Received };
Domain getDomain(Value value);

/// The most tokens of `value`, if the function is given at most `bound`.
int64_t getMaxTokensOf(Value value, int64_t bound);

/// A `moe.weight` that is all of the tensor `source`.
WeightOp createWeight(OpBuilder &b, Location loc, StringRef name, Type type,
                      StringRef source);

/// Whether their formats let `matrix` be cut into more of the `experts`.
bool canAppend(WeightOp experts, WeightOp matrix);

/// The `moe.weight` that `user` refers to as `name`, or null.
WeightOp lookupWeight(Operation *user, Attribute name);

/// The `moe.parameter` likewise.
ParameterOp lookupParameter(Operation *user, FlatSymbolRefAttr name);

/// A plane of `weights` where their parameter has it, and with its strides:
///
///   values             [slot, projection, row, column]
///   scales             [slot, projection, row / format.rows, group]
///   row_scales         [slot, projection, row]
///   second_scales      [slot, projection, row]
///   slot_input_scales  [slot]
///
/// Null if they have no such plane, or if strides cannot describe it.
MemRefType getInPlaceType(Operation *user, ArrayAttr weights, Plane plane);

/// A buffer with these strides, in elements. Those of a size 1 become 0.
MemRefType getStridedType(ArrayRef<int64_t> shape, Type element,
                          ArrayRef<int64_t> strides, int64_t offset = 0);
/// The bytes from a static buffer's first element to the end of its last.
int64_t getSpanBytes(MemRefType type);
/// How far its first element lies from the start of its parameter.
int64_t getOffsetBytes(MemRefType type);

/// Whether the layer's weights are parameters, or its routing has other types
/// than `moe.route` gives. Such a layer is one rank's part of a caller's own
/// sharding, and no pass shards or places it.
bool isForEngine(ModuleOp layer);

constexpr llvm::StringLiteral kTargetAttrName = "moe.target";

/// The `moe.target` of the module around `op`, or null.
TargetAttr getTarget(Operation *op);

/// On a layer's arguments and results; the second marks a host function's.
constexpr llvm::StringLiteral kNameAttrName = "moe.name";
constexpr llvm::StringLiteral kResultAttrName = "moe.result";

constexpr llvm::StringLiteral kMeshAttrName = "moe.mesh";

/// The `moe.mesh` of the module around `op`; without one, that of one rank.
MeshAttr getMesh(Operation *op);

/// The `moe.max_tokens` of `function`, if it has one.
std::optional<int64_t> getMaxTokens(Operation *function);
void setMaxTokens(Operation *function, int64_t maxTokens);
/// The `moe.pipelined_above` of `function`, where 0 stands for none.
int64_t getPipelinedAbove(Operation *function);
void setPipelinedAbove(Operation *function, int64_t numTokens);

} // namespace mlir::moe

#endif // MOEDIALECT_MOE_MOE_H
