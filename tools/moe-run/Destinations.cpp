//===- Destinations.cpp - Where results may be written --------------------===//

#include "Destinations.h"

#include "MoeRuntime/Checkpoint.h"
#include "MoeRuntime/Placement.h"
#include "MoeRuntime/TensorFile.h"

#include <filesystem>

using namespace moerun;
using moert::Checkpoint;
using moert::fail;
using moert::isSameFile;
namespace fs = std::filesystem;

namespace {
/// A path, and the option that gives it.
struct Argument {
  const char *option;
  std::string path;
};
using Arguments = std::vector<Argument>;
} // namespace

static Arguments keepGiven(Arguments arguments) {
  llvm::erase_if(arguments, [](const Argument &a) { return a.path.empty(); });
  return arguments;
}

static Arguments listResults(const Options &o) {
  return keepGiven({{"--output", o.output},
                    {"--record-routing", o.recordRouting},
                    {"--record-loads", o.recordLoads},
                    {"--write-machine", o.machinePath},
                    {"-o", o.emitPath == "-" ? "" : o.emitPath}});
}

static Arguments listInputs(const Options &o) {
  Arguments inputs{{"--input", o.input},
                   {"--routing", o.routing},
                   {"--balance", o.balance},
                   {"--loads", o.loads},
                   {"--families", o.import.families.value_or("")}};
  std::error_code error;
  for (fs::directory_iterator file(o.input, error), end; !error && file != end;
       file.increment(error))
    if (file->path().filename().string().rfind("inputs-", 0) == 0)
      inputs.push_back({"--input", file->path()});
  for (const std::string &path : o.placements)
    inputs.push_back({"--placement", path});
  // The name of a built-in machine is no path.
  std::error_code ignored;
  if (fs::exists(o.sharding.machine, ignored))
    inputs.push_back({"--machine", o.sharding.machine});
  return keepGiven(inputs);
}

/// Whether `file` is of a kind that this tool writes and that no model has, so
/// that a run can be repeated with its results in the model's folder.
static bool isEarlierResult(const fs::path &file) {
  for (const char *extension : {".npy", ".mlir", ".ptx", ".moe"})
    if (file.extension() == extension)
      return true;
  if (auto tensors = moert::listTensorFile(file); tensors.ok())
    return llvm::is_contained(tensors->names, "output") ||
           llvm::is_contained(tensors->names, "topk_ids");
  return moert::readLoads(file).ok() || moert::Placement::read(file).ok();
}

/// The model's file below `folder` that `path` leads to, or nothing.
static fs::path findBelow(const fs::path &folder, const std::string &path) {
  std::error_code error;
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored))
    return {};
  // In the Hub's cache, other revisions and the blobs lie beside a snapshot.
  fs::path above = fs::canonical(folder, ignored).parent_path();
  bool isSnapshot = above.filename() == "snapshots" &&
                    fs::is_directory(above.parent_path() / "blobs", ignored);
  for (fs::recursive_directory_iterator
           file(isSnapshot ? above.parent_path() : folder,
                fs::directory_options::skip_permission_denied, error),
       end;
       !error && file != end; file.increment(error))
    if (fs::equivalent(*file, path, ignored) && !isEarlierResult(*file))
      return *file;
  return {};
}

/// `model` is the model, or its `--weights`.
static Status checkSparesModel(const fs::path &model,
                               const Arguments &results) {
  std::error_code ignored;
  bool isFolder = fs::is_directory(model, ignored);
  fs::path folder =
      isFolder ? model : fs::absolute(model, ignored).parent_path();
  // These count even if they are absent, as a new one would be read.
  std::vector<std::string> named{model};
  for (const char *name : {"hf_quant_config.json", "quant_config.json",
                           "quantization_config.json", "quantize_config.json"})
    named.push_back(folder / name);
  bool ownsFolder = isFolder || Checkpoint::hasFilesIn(folder);
  if (ownsFolder) {
    named.push_back(folder / "config.json");
    llvm::append_range(named, Checkpoint::listFiles(folder));
  }

  for (const Argument &result : results) {
    for (const std::string &file : named)
      if (isSameFile(result.path, file))
        return fail(result.option, " would write to '", file,
                    "', which belongs to the model; name another file");
    if (fs::path file = ownsFolder ? findBelow(folder, result.path) : "";
        !file.empty())
      return fail(result.option, " would write to '", file.string(),
                  "', which lies in the model's folder and is no earlier "
                  "result; name another file");
  }
  return {};
}

Status moerun::checkDestinations(const Options &options) {
  Arguments results = listResults(options);
  if (results.empty())
    return {};
  for (const std::string &model : {options.model, options.weights})
    if (std::error_code ignored; fs::exists(model, ignored))
      MOE_TRY(checkSparesModel(model, results));
  for (auto [index, result] : llvm::enumerate(results)) {
    for (const Argument &input : listInputs(options))
      if (isSameFile(result.path, input.path))
        return fail(result.option, " would write to '", input.path, "', which ",
                    input.option, " reads; name another file");
    for (const Argument &other : llvm::ArrayRef(results).take_front(index))
      if (isSameFile(result.path, other.path))
        return fail("two results, ", other.option, " and ", result.option,
                    ", would be written to '", result.path, "'");
    MOE_TRY(moert::checkWritable(result.path));
  }
  return {};
}
