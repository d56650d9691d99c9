//===- Loads.cpp - Showing and balancing the loads ------------------------===//

#include "Loads.h"

#include "Console.h"
#include "MoeRuntime/OutputFiles.h"
#include "llvm/Support/FormatVariadic.h"

using namespace moerun;
using llvm::formatv;
namespace json = llvm::json;

json::Object moerun::toJson(const Loads &loads) {
  return json::Object{{"experts", json::Array(loads.experts)},
                      {"ranks", json::Array(loads.ranks)}};
}

template <typename T>
static void printRows(llvm::raw_ostream &os, llvm::StringRef what,
                      const std::vector<T> &loads) {
  constexpr size_t kPerLine = 8;
  double mean = static_cast<double>(llvm::sum_of(loads)) / loads.size();
  os << formatv("Load by {0}; the heaviest has {1:f3} times the mean:", what,
                mean > 0 ? *llvm::max_element(loads) / mean : 1);
  for (auto [index, load] : llvm::enumerate(loads)) {
    if (index % kPerLine == 0)
      os << formatv("\n{0,6}:", index);
    os << formatv(" {0,10:f1}", static_cast<double>(load));
  }
  os << '\n';
}

void moerun::printLoads(llvm::raw_ostream &os, const Loads &loads) {
  printRows(os, "expert", loads.experts);
  printRows(os, "ep position", loads.ranks);
}

Status moerun::balance(Layer &layer) {
  const Options &options = layer.options;
  const Model &model = layer.model;
  MOE_ASSIGN(std::vector<int64_t> experts, layer.readLoads(options.balance));
  driver::ProgramRequest request{options.sharding};
  if (request.sharding.parallel == "auto")
    request.sharding.parallel = "ep";
  request.completeMachine({});
  MOE_TRY(layer.program.plan(request));
  int64_t ep = layer.program.getPlan().candidates[0].sharding.ep;
  // Ranks have equal numbers of slots, so rounding up costs no memory.
  int64_t numSlots = llvm::alignTo(
      model.numExperts + std::min(options.spareSlots, mlir::moe::kMaxExperts),
      ep);
  // Where routing ties no experts together, each is a group.
  int64_t numGroups = model.numGroups > 1 ? model.numGroups : model.numExperts;
  MOE_ASSIGN(moert::Placement placement,
             moert::balance(experts, {numSlots, ep, options.nodes,
                                      options.nodes > 1 ? numGroups : 1}));
  moert::OutputFiles files;
  MOE_TRY(files.add(options.emitPath, {placement.toJson()}));

  Loads before{
      experts,
      moert::Placement::inOrder(model.numExperts).getRankLoads(experts, ep)};
  std::vector<double> after = placement.getRankLoads(experts, ep);
  if (options.json) {
    llvm::outs() << formatv("{0:2}\n",
                            json::Value(json::Object{
                                {"version", 1},
                                {"loads", toJson(before)},
                                {"balanced_loads", toJson({experts, after})}}));
  } else {
    printLoads(llvm::outs(), before);
    printRows(llvm::outs(), "ep position, once placed", after);
  }
  MOE_TRY(flushStandardOutput());
  return files.commit();
}
