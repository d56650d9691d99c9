//===- Request.h - What the options of moe-shard allow ----------*- C++ -*-===//

#ifndef TRANSFORMS_SHARDING_REQUEST_H
#define TRANSFORMS_SHARDING_REQUEST_H

#include "MoeDialect/Transforms/Planner.h"

namespace mlir::moe {

/// The options, checked and parsed.
struct Request {
  TokenLayout tokens;
  /// The sizes of `ep` to consider.
  SmallVector<int64_t> epSizes;
  bool allowsLocal;
  /// The other dispatchers to consider.
  SmallVector<Dispatcher> dispatchers;
  enum class Pipelining : uint8_t { Auto, Always, Never } pipelining;

  static moert::Result<Request> parse(const MoeShardOptions &options);
};

/// As options spell it.
std::string getOptionName(Dispatcher dispatcher);

} // namespace mlir::moe

#endif // TRANSFORMS_SHARDING_REQUEST_H
