//===- Backend.cpp - The list of GEMM back ends ---------------------------===//

#include "Codegen/Gemm/Backend.h"
#include "Codegen/Cpu/Schedule.h"
#include "Codegen/Simt/Schedule.h"
#include "Codegen/Sm80/Schedule.h"
#include "Codegen/Sm90/Schedule.h"

using namespace mlir;
using namespace mlir::moe;

ArrayRef<const GemmBackend *> moe::listGemmBackends() {
  static const GemmBackend *const kBackends[] = {
      &sm90::getBackend(), &sm80::getBackend(), &simt::getBackend(),
      &cpu::getBackend()};
  return kBackends;
}

const GemmBackend &moe::getBackend(GemmScheduleAttr schedule) {
  return **llvm::find_if(listGemmBackends(), [&](const GemmBackend *backend) {
    return backend->owns(schedule);
  });
}

const TensorCoreBackend *moe::findTensorCoreBackend(tile::KernelOp kernel) {
  tile::MatmulOp matmul = kernel.getMatmul();
  return matmul ? getBackend(matmul.getSchedule()).asTensorCoreBackend()
                : nullptr;
}

std::optional<BlockResources> moe::findResources(tile::KernelOp kernel) {
  const TensorCoreBackend *backend = findTensorCoreBackend(kernel);
  if (!backend)
    return std::nullopt;
  tile::MatmulOp matmul = kernel.getMatmul();
  return backend->getResources(matmul.getSchedule(), matmul.getGemmTypes());
}
