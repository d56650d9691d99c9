//===- Machine.cpp - The GPUs and links that a plan is for ----------------===//

#include "Transforms/Sharding/Machine.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"

#include <cmath>

using namespace mlir::moe;
using moert::fail;
using moert::Result;

namespace {
struct Key {
  llvm::StringLiteral name;
  double Machine::*field;
  bool isCount = false;
};
} // namespace

constexpr Key kKeys[] = {{"memory_gb", &Machine::memoryGb},
                         {"memory_gbps", &Machine::memoryGbps},
                         {"tflops", &Machine::tflops},
                         {"processors", &Machine::processors, true},
                         {"ranks_per_node", &Machine::ranksPerNode, true},
                         {"link_gbps", &Machine::linkGbps},
                         {"link_latency_us", &Machine::linkLatencyUs},
                         {"network_gbps", &Machine::networkGbps},
                         {"network_latency_us", &Machine::networkLatencyUs}};

static moert::Status setKey(Machine &machine, llvm::StringRef name,
                            const llvm::json::Value &value) {
  constexpr double kMaxCount = 1 << 16;
  double number = value.getAsNumber().value_or(0);
  if (name == "version")
    return number == 1 ? moert::Status() : fail("expected version 1");
  llvm::SmallVector<llvm::StringRef> names;
  for (const Key &key : kKeys) {
    names.push_back(key.name);
    if (key.name != name)
      continue;
    if (!(number > 0) || !std::isfinite(number) ||
        (key.isCount && (number != std::floor(number) || number > kMaxCount)))
      return fail("expected '", name.str(), "' to be a positive ",
                  key.isCount ? "integer of at most 65536" : "number");
    machine.*key.field = number;
    return {};
  }
  return fail("unknown key '", name.str(), "'; expected ",
              llvm::join(names, ", "));
}

Result<Machine> mlir::moe::findMachine(const std::string &name) {
  Machine machine;
  machine.name = name;
  if (name == "h200") {
    machine.memoryGb = 141;
    machine.memoryGbps = 4800;
  }
  if (name == "h100" || name == "h200")
    return machine;

  auto text = llvm::MemoryBuffer::getFile(name);
  if (!text)
    return fail("expected the machine h100, h200 or a JSON file; cannot read ",
                name, ": ", text.getError().message());
  // A description has no nesting, and the parser would recurse into it.
  llvm::StringRef contents = (*text)->getBuffer();
  contents.consume_front("\xef\xbb\xbf");
  if (contents.count('{') != 1 || contents.contains('['))
    return fail(name, ": expected one object of numbers");
  llvm::Expected<llvm::json::Value> root = llvm::json::parse(contents);
  if (!root)
    return fail(name, ": ", llvm::toString(root.takeError()));
  if (!root->getAsObject())
    return fail(name, ": expected one object of numbers");
  for (const auto &[key, value] : *root->getAsObject())
    if (moert::Status status = setKey(machine, key, value); !status.ok())
      return fail(name, ": ", status.error().message);
  return machine;
}
