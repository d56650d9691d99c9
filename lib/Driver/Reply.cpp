//===- Reply.cpp - Answering a request from another process ---------------===//

#include "Driver/JsonRequest.h"
#include "MoeDialect/Moe/Moe.h"
#include "MoeRuntime/OutputFiles.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"

#include <nlohmann/json.hpp>

using namespace mlir;
using namespace mlir::moe;
using namespace mlir::moe::driver;
using Json = nlohmann::json;

namespace {
struct NoteList : Observer {
  void note(const Twine &message) override { notes.push_back(message.str()); }

  std::vector<std::string> notes;
};
} // namespace

static std::string getIdentity(const Model &model, const JsonRequest &request) {
  llvm::BLAKE3 hash;
  hash.update(request.settings);
  hash.update(describeCode(model));
  return llvm::toHex(hash.final<16>(), /*LowerCase=*/true);
}

/// Those that get no tensor cores on a GPU, which holds for every token count.
static Result<std::vector<std::string>>
listPlainGemms(const Model &model, const moert::GpuArch *arch) {
  std::vector<std::string> labels;
  if (!arch)
    return labels;
  MoeSelectScheduleOptions options;
  options.target = arch->name;
  options.maxTokens = 1;
  OwningOpRef<ModuleOp> layer = model.module.get().clone();
  PassManager passes(layer->getContext());
  passes.addPass(createMoeFuse());
  passes.addPass(createMoeQuantizeInputs({options.target}));
  passes.addPass(createMoeSelectSchedule(options));
  if (failed(passes.run(*layer)))
    return moert::fail("cannot schedule the layer");
  layer->walk([&](FusedGemmOp gemm) {
    if (!gemm.isDot() &&
        !moert::findGemmUnit(gemm.getScheduleAttr().getUnit())->usesTensorCores)
      labels.push_back(gemm.getLabel());
  });
  return labels;
}

static Result<Json> compileLayer(MLIRContext &context,
                                 const JsonRequest &request,
                                 Observer &observer) {
  const LayerRequest &layer = request.layer;
  MOE_TRY(checkShardOptions(layer.program.sharding));
  llvm::SourceMgr sources;
  MOE_ASSIGN(Model model, loadModel(context, sources, layer.model));
  std::string identity = getIdentity(model, request);
  Json reply{
      {"identity", identity},
      {"layer", model.decoderLayer ? Json(*model.decoderLayer) : Json()}};
  if (request.output.empty()) {
    MOE_ASSIGN(reply["plain-gemms"], listPlainGemms(model, layer.target.arch));
  } else if (!llvm::is_contained(request.known, identity)) {
    MOE_TRY(moert::checkWritable(request.output));
    MOE_ASSIGN(Target target, chooseTarget(layer.target, observer));
    target.compile.schedule.force = request.schedule;
    MOE_ASSIGN(std::string module, emit(model, Level::Module, layer.program,
                                        target.compile, observer));
    MOE_TRY(moert::writeFileAtomically(request.output, {module}));
  }
  return reply;
}

static Json describeFailure(const char *kind, const std::string &message) {
  return {{"error", {{"kind", kind}, {"message", message}}}};
}

static Json answer(const std::string &path) {
  Result<JsonRequest> request = readJsonRequest(path);
  if (!request.ok())
    return describeFailure("malformed", request.error().message);
  if (auto *source =
          std::get_if<DescribedExperts>(&request->layer.model.source))
    if (Status status = checkExperts(source->experts, *source->tensors);
        !status.ok())
      return describeFailure("invalid-value", status.error().message);

  std::unique_ptr<MLIRContext> context = createContext();
  std::string faults;
  ScopedDiagnosticHandler handler(context.get(), [&](Diagnostic &diagnostic) {
    faults += diagnostic.str() + '\n';
    for (Diagnostic &remark : diagnostic.getNotes())
      faults += remark.str() + '\n';
  });
  NoteList observer;
  Result<Json> reply = compileLayer(*context, *request, observer);
  if (!reply.ok())
    return describeFailure("refused", faults + reply.error().message);
  (*reply)["notes"] = observer.notes;
  return std::move(*reply);
}

std::string driver::answerRequest(const std::string &path) {
  // A message may quote a path that is not UTF-8.
  return answer(path).dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true,
                           Json::error_handler_t::replace);
}
