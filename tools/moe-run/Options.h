//===- Options.h - The command line -----------------------------*- C++ -*-===//

#ifndef MOE_RUN_OPTIONS_H
#define MOE_RUN_OPTIONS_H

#include "MoeRuntime/DType.h"
#include "MoeRuntime/Result.h"

#include <vector>

namespace moerun {

using moert::Result;
using moert::Status;

enum class TargetChoice : uint8_t {
  Auto,
  Cpu,
  Cuda,
  Hopper,
  Turing,
  Reference
};
enum class Level : uint8_t { None, Moe, Sharded, Tile, Nvvm, Ptx, Module };

struct Options {
  std::string model;
  std::string weights;
  std::optional<int64_t> layer;
  std::optional<moert::DType> dtype;
  uint64_t seed = 0;

  std::string input;
  std::vector<int64_t> tokens;
  std::string output;

  TargetChoice target = TargetChoice::Auto;
  bool emulate = false;
  /// Empty for all that the CPU has.
  std::string instructions;
  /// 0 if it is not given.
  int64_t maxTokens = 0;
  bool batchInvariant = false;
  /// At least one; an empty one forces nothing.
  std::vector<std::string> schedules;
  /// Empty for no cache.
  std::string cacheFolder;

  Level emit = Level::None;
  std::string emitPath;

  bool check = false;
  bool bench = false;
  /// Times few replays, and no single kernels.
  bool quick = false;
  bool json = false;
  bool explain = false;
};

/// Exits after `--help` and `--version`.
Result<Options> parseOptions(int argc, char **argv);

/// Tells the user something on standard error.
void note(const std::string &message);

} // namespace moerun

#endif // MOE_RUN_OPTIONS_H
