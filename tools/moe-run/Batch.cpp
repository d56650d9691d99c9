//===- Batch.cpp - Tokens on the host -------------------------------------===//

#include "Batch.h"

#include <numeric>

using namespace moerun;
using moert::fail;

int64_t Batch::getNumTokens() const {
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1},
                         std::multiplies<>());
}

std::vector<float> Batch::getTokens(int64_t first, int64_t count) const {
  std::vector<float> values(count * getWidth());
  moert::convert(data.data() + first * getWidth() * sizeOf(type), type,
                 values.data(), moert::DType::F32, values.size());
  return values;
}

Batch Batch::cut(int64_t first, int64_t count) const {
  Batch result{{type, {count, getWidth()}, {}}};
  size_t rowBytes = getWidth() * sizeOf(type);
  result.data.resize(count * rowBytes);
  for (int64_t row = 0; row < count; ++row)
    std::copy_n(&data[(first + row) % getNumTokens() * rowBytes], rowBytes,
                &result.data[row * rowBytes]);
  return result;
}

Batch Batch::reshapeFor(const moert::Manifest::Tokens &kind) const {
  Batch result{{kind.type, shape, {}}};
  result.shape.back() = kind.width;
  result.data.resize(kind.getBytes(getNumTokens()));
  return result;
}

Result<Batch> moerun::readBatch(const std::string &path, const Model &model) {
  MOE_ASSIGN(auto tensor, moert::readTensorFile(path, "hidden_states"));
  Batch stored{std::move(tensor)};
  if (stored.shape.size() != 2 && stored.shape.size() != 3)
    return fail(path, " holds a tensor of shape ",
                moert::formatShape(stored.shape),
                "; expected [tokens, hidden] or [batch, sequence, hidden]");
  if (stored.getWidth() != model.input.width)
    return fail(path, " holds tokens of width ", stored.getWidth(),
                ", but the layer's hidden size is ", model.input.width);
  if (stored.type == model.input.type)
    return stored;
  Batch batch = stored.reshapeFor(model.input);
  moert::convert(stored.data.data(), stored.type, batch.data.data(), batch.type,
                 batch.getNumTokens() * batch.getWidth());
  return batch;
}

Batch moerun::makeRandomBatch(const Model &model, int64_t numTokens,
                              uint64_t seed) {
  Batch batch{{model.input.type, {numTokens, model.input.width}, {}}};
  batch.data.resize(model.input.getBytes(numTokens));
  moert::fillRandom(seed, numTokens * model.input.width, batch.type,
                    batch.data.data());
  return batch;
}
