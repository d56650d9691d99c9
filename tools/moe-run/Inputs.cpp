//===- Inputs.cpp - The batches that a run is given -----------------------===//

#include "Inputs.h"

using namespace moerun;
using moert::fail;

Status Inputs::prepare() {
  constexpr int64_t kSmallBatch = 16;
  counts = options.tokens;
  if (!options.input.empty()) {
    MOE_ASSIGN(Batch batch, readBatch(options, model));
    if (counts.empty())
      counts = {batch.getNumTokens()};
    if (int64_t most = *llvm::max_element(counts); most > batch.getNumTokens())
      return fail("cannot cut ", most, " tokens from ", options.input,
                  ", which holds ", batch.getNumTokens());
    given = std::move(batch);
  }
  if (int64_t total = llvm::sum_of(options.rankTokens);
      !options.rankTokens.empty() && counts[0] != total)
    return fail("--rank-tokens adds up to ", total, ", but ", options.input,
                " holds ", counts[0], " tokens");
  if (counts.empty())
    counts = {model.maxTokens ? std::min(model.maxTokens, kSmallBatch)
                              : kSmallBatch};
  return {};
}

Batch Inputs::getBatch(int64_t count, int64_t index) const {
  if (!given)
    return makeRandomBatch(model, count, options.seed + index);
  return given->cut(index * count, count);
}
