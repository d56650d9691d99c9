//===- HubCache.cpp - Models in the Hub's local cache ---------------------===//

#include "HubCache.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Regex.h"

using namespace llvm;
namespace fs = llvm::sys::fs;

/// By the variables that huggingface_hub reads, in its order.
static std::string findCache() {
  constexpr std::pair<const char *, const char *> kPlaces[] = {
      {"HF_HUB_CACHE", ""},
      {"HUGGINGFACE_HUB_CACHE", ""},
      {"HF_HOME", "/hub"},
      {"XDG_CACHE_HOME", "/huggingface/hub"}};
  std::string given = "~/.cache/huggingface/hub";
  for (auto [variable, rest] : reverse(kPlaces))
    if (const char *value = std::getenv(variable); value && *value)
      given = std::string(value) + rest;
  SmallString<128> path;
  fs::expand_tilde(given, path);
  return path.str().str();
}

moert::Result<std::string> moerun::resolveModel(const std::string &name) {
  const std::string part = "[[:alnum:]_][[:alnum:]_.-]*";
  SmallVector<StringRef> found;
  if (fs::exists(name) || fs::is_symlink_file(name) ||
      Regex(R"(\.(json|mlir|safetensors)$)").match(name) ||
      !Regex("^(" + part + ")/(" + part + ")(@(" + part + "(/" + part +
             ")*))?$")
           .match(name, &found))
    return name;
  const std::string cache = findCache();
  const std::string folder =
      (cache + "/models--" + found[1] + "--" + found[2]).str();
  // A branch or a tag leads to a commit.
  std::string revision = found[4].empty() ? "main" : found[4].str();
  if (auto commit = MemoryBuffer::getFile(folder + "/refs/" + revision))
    revision = (*commit)->getBuffer().trim();
  if (std::string snapshot = folder + "/snapshots/" + revision;
      !revision.empty() && fs::is_directory(snapshot))
    return snapshot;
  return moert::fail(
      "cannot open ", name, ": it is no local path, and the Hub's cache in ",
      cache, fs::exists(folder) ? " lacks that revision" : " has no such model",
      "; nothing is downloaded, so fetch it first with `hf download ",
      found[1].str(), "/", found[2].str(),
      found[4].empty() ? "" : " --revision " + found[4].str(), "`");
}
