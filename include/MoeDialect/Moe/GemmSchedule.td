//===- GemmSchedule.td - The interface of schedules --------*- tablegen -*-===//

#ifndef MOE_GEMM_SCHEDULE_TD
#define MOE_GEMM_SCHEDULE_TD

include "mlir/IR/OpBase.td"

def Moe_GemmSchedule : AttrInterface<"GemmScheduleAttr"> {
  let cppNamespace = "::mlir::moe";
  let description = "How one back end cuts a GEMM into tiles and computes them.";
  let methods = [
    InterfaceMethod<"The fields that all back ends share.",
                    "::mlir::moe::GemmTiling", "getTiling">,
    InterfaceMethod<"The instructions that multiply, as reports name them.",
                    "::llvm::StringRef", "getUnit">,
    InterfaceMethod<"All fields, as `name=value`.", "std::string", "describe">,
    InterfaceMethod<"Whether the epilogue can work on whole rows.",
                    "bool", "canQuantiseOutput">,
    InterfaceMethod<[{
        The rule that it breaks for these operands; empty if it can multiply
        them.
      }], "std::string", "findViolation",
      (ins "const ::mlir::moe::OperandTypes &":$types,
           "const ::moert::WeightLayout &":$layout)>
  ];
}

/// Where a `:` may follow, an op puts it in parentheses. MLIR would read what
/// comes after that as the attribute's own type.
def Moe_ScheduleAttr : Attr<Moe_GemmSchedule.predicate, "a GEMM schedule"> {
  let storageType = "::mlir::moe::GemmScheduleAttr";
  let returnType = storageType;
  let convertFromStorage = "$_self";
}

#endif // MOE_GEMM_SCHEDULE_TD
