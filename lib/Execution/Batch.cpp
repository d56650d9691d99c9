//===- Batch.cpp - Tokens on the host -------------------------------------===//

#include "MoeDialect/Execution/Batch.h"

#include <cmath>
#include <numeric>

using namespace mlir::moe;
using namespace mlir::moe::execution;
using moert::DType;
using moert::HostTensor;
using Kind = moert::Manifest::Tokens;

static int64_t multiply(const moert::Shape &shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1},
                         std::multiplies<>());
}

static size_t getTokenBytes(const HostTensor &tensor) {
  return tensor.shape.back() * sizeOf(tensor.type);
}

Batch Batch::makeZeros(const moert::Shape &leading,
                       llvm::ArrayRef<Kind> kinds) {
  Batch batch{leading, {}};
  for (const Kind &kind : kinds) {
    batch.tensors.push_back(
        {kind.type, leading,
         std::vector<std::byte>(kind.getBytes(multiply(leading)))});
    batch.tensors.back().shape.push_back(kind.width);
  }
  return batch;
}

int64_t Batch::getNumTokens() const { return multiply(leading); }

std::vector<double> Batch::getValues(size_t index, int64_t first,
                                     int64_t count) const {
  const HostTensor &tensor = tensors[index];
  std::vector<double> values(count * tensor.shape.back());
  moert::convert(tensor.data.data() + first * getTokenBytes(tensor),
                 tensor.type, values.data(), DType::F64, values.size());
  return values;
}

ReferenceTensors Batch::getValues() const {
  ReferenceTensors values;
  for (size_t index = 0; index < tensors.size(); ++index)
    values.push_back(getValues(index, 0, getNumTokens()));
  return values;
}

Batch Batch::cut(int64_t first, int64_t count) const {
  Batch result{{count}, {}};
  int64_t numTokens = getNumTokens();
  for (const HostTensor &tensor : tensors) {
    size_t rowBytes = getTokenBytes(tensor);
    HostTensor &part = result.tensors.emplace_back(
        HostTensor{tensor.type,
                   {count, tensor.shape.back()},
                   std::vector<std::byte>(count * rowBytes)});
    for (int64_t row = 0; row < count; ++row)
      std::copy_n(&tensor.data[(first + row) % numTokens * rowBytes], rowBytes,
                  &part.data[row * rowBytes]);
  }
  return result;
}

std::string Batch::getBytes() const {
  std::string bytes;
  for (const HostTensor &tensor : tensors)
    bytes.append(reinterpret_cast<const char *>(tensor.data.data()),
                 tensor.data.size());
  return bytes;
}

double Batch::getRms() const {
  double sum = 0;
  for (int64_t token = 0, end = getNumTokens(); token < end; ++token)
    for (double value : getValues(0, token, 1))
      sum += value * value;
  auto count = static_cast<double>(getNumTokens() * tensors[0].shape.back());
  return count > 0 ? std::sqrt(sum / count) : 0;
}

Batch execution::makeRandomBatch(const Model &model, int64_t numTokens,
                                 uint64_t seed) {
  Batch batch = Batch::makeZeros({numTokens}, model.inputs);
  for (auto [index, tensor] : llvm::enumerate(batch.tensors)) {
    uint64_t own = seed + (uint64_t{index} << 48);
    int64_t count = multiply(tensor.shape);
    if (isInteger(tensor.type))
      moert::fillRandomIds(own, count, model.idRanges[index].limit,
                           reinterpret_cast<int32_t *>(tensor.data.data()));
    else
      moert::fillRandom(own, count, tensor.type, tensor.data.data());
  }
  return batch;
}
