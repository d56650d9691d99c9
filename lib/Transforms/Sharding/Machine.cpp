//===- Machine.cpp - The GPUs and links that a plan is for ----------------===//

#include "Transforms/Sharding/Machine.h"

#include "MoeRuntime/Json.h"
#include "llvm/ADT/StringExtras.h"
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

/// Eight to a node. With NVLink each has a network card of 400 Gb/s, and on
/// PCIe two share one.
Machine::Machine(const moert::GpuDevice &device)
    : name(device.name), device(device.name),
      arch(moert::findGpuArch(device.arch)), memoryGb(device.memoryGb),
      memoryGbps(device.memoryGbps), tflops(device.tflops),
      processors(static_cast<double>(device.processors)),
      linkGbps(device.linkGbps) {
  constexpr double kMostPcieGbps = 64;
  if (linkGbps > kMostPcieGbps)
    return;
  linkLatencyUs *= 2;
  networkGbps /= 2;
}

std::string Machine::toJson() const {
  nlohmann::ordered_json root{{"version", 1}, {"device", device}};
  for (const Key &key : kKeys)
    if (key.isCount)
      root[key.name.str()] = static_cast<int64_t>(this->*key.field);
    else
      root[key.name.str()] = this->*key.field;
  return root.dump(2) + "\n";
}

static std::string listDevices() {
  llvm::SmallVector<llvm::StringRef> names;
  for (const moert::GpuDevice &device : moert::listGpuDevices())
    names.push_back(device.name);
  return llvm::join(names, ", ");
}

static moert::Status setKey(Machine &machine, llvm::StringRef name,
                            const nlohmann::json &value) {
  constexpr double kMaxCount = 1 << 16;
  double number = value.is_number() ? value.get<double>() : 0;
  if (name == "version")
    return number == 1 ? moert::Status() : fail("expected version 1");
  llvm::SmallVector<llvm::StringRef> names{"device"};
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
  if (const moert::GpuDevice *device = moert::findGpuDevice(name))
    return Machine(*device);
  auto text = llvm::MemoryBuffer::getFile(name);
  if (!text)
    return fail("expected the machine ", listDevices(),
                " or a JSON file; cannot read ", name, ": ",
                text.getError().message());
  MOE_ASSIGN(const nlohmann::json root,
             moert::parseJson((*text)->getBuffer(), name));
  if (!root.is_object() || llvm::any_of(root, [](const nlohmann::json &value) {
        return value.is_structured();
      }))
    return fail(name, ": expected one object of numbers");
  const moert::GpuDevice *device =
      &moert::getDefaultGpuArch().getReferenceDevice();
  if (auto given = root.find("device"); given != root.end())
    device = given->is_string()
                 ? moert::findGpuDevice(given->get<std::string>())
                 : nullptr;
  if (!device)
    return fail(name, ": expected 'device' to be one of ", listDevices());
  Machine machine(*device);
  machine.name = name;
  for (const auto &[key, value] : root.items())
    if (moert::Status status = setKey(machine, key, value);
        key != "device" && !status.ok())
      return fail(name, ": ", status.error().message);
  return machine;
}
