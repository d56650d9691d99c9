//===- Cache.cpp - Compiled layers on disk --------------------------------===//

#include "Driver/Cache.h"

#include "Driver/Host.h"
#include "MoeRuntime/TensorFile.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Object/BuildID.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/CachePruning.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"

#include <unistd.h>

using namespace mlir;
using namespace mlir::moe;
namespace fs = llvm::sys::fs;

/// The linker's hash of the running program; empty if there is none.
static std::string getBuildId() {
  auto file = llvm::object::ObjectFile::createObjectFile("/proc/self/exe");
  if (!file) {
    llvm::consumeError(file.takeError());
    return {};
  }
  return llvm::toHex(llvm::object::getBuildID(file->getBinary()));
}

static std::string digest(StringRef text) {
  return llvm::toHex(llvm::BLAKE3::hash<20>(llvm::arrayRefFromStringRef(text)));
}

std::string moe::getDefaultCacheFolder() {
  if (const char *given = std::getenv("MOE_CACHE_DIR"))
    return given;
  SmallString<128> folder;
  if (!llvm::sys::path::cache_directory(folder))
    return {};
  llvm::sys::path::append(folder, "moe-mlir");
  return std::string(folder);
}

CacheEntry::CacheEntry(ModuleOp layer, const CompileOptions &options)
    : folder(options.cacheFolder) {
  std::string key = getBuildId();
  if (key.empty())
    return;
  llvm::raw_string_ostream os(key);
  llvm::orc::JITTargetMachineBuilder host = getHost(options);
  os << '\n' << host.getCPU() << ' ' << host.getFeatures().getString() << '\n';
  if (options.forGpu)
    os << describeAssembler() << '\n';
  // The text of a pipeline has every option of every pass.
  PassManager passes(layer.getContext());
  buildPipeline(passes, options);
  passes.printAsTextualPipeline(os);
  layer.print(os, OpPrintingFlags().printGenericOpForm());
  // LLVM prunes only files with this prefix.
  path = folder + "/llvmcache-" + digest(key);
}

/// An entry is the digest of the rest, then strings, each after its length.
static void appendString(std::string &bytes, StringRef text) {
  bytes += llvm::formatv("{0}:", text.size());
  bytes += text;
}

static bool takeString(StringRef &bytes, std::string &text) {
  size_t size = 0;
  if (bytes.consumeInteger(10, size) || !bytes.consume_front(":") ||
      size > bytes.size())
    return false;
  text = bytes.take_front(size);
  bytes = bytes.drop_front(size);
  return true;
}

std::optional<Artifact> CacheEntry::read() const {
  llvm::Expected<fs::file_t> file = fs::openNativeFileForRead(path);
  if (!file) {
    llvm::consumeError(file.takeError());
    return std::nullopt;
  }
  // An entry is code that will run, so none is taken from another user.
  fs::file_status status;
  SmallString<0> contents;
  bool isRead = !fs::status(*file, status) &&
                (status.getUser() == geteuid() || status.getUser() == 0) &&
                !llvm::errorToBool(fs::readNativeFileToEOF(*file, contents));
  isRead &= !fs::closeFile(*file);

  StringRef bytes = contents;
  std::string checksum;
  Artifact artifact;
  if (!isRead || !takeString(bytes, checksum) || checksum != digest(bytes) ||
      !takeString(bytes, artifact.object))
    return std::nullopt;
  while (!bytes.empty()) {
    moert::GpuImage &image = artifact.images.emplace_back();
    if (!takeString(bytes, image.ptx) || !takeString(bytes, image.cubin))
      return std::nullopt;
  }
  return artifact;
}

moert::Status CacheEntry::write(const Artifact &artifact) const {
  if (path.empty())
    return moert::fail("the program was linked without a build ID");
  if (std::error_code error = fs::create_directories(
          folder, /*IgnoreExisting=*/true, fs::perms::owner_all))
    return moert::fail("cannot create ", folder, ": ", error.message());
  std::string bytes;
  appendString(bytes, artifact.object);
  for (const moert::GpuImage &image : artifact.images) {
    appendString(bytes, image.ptx);
    appendString(bytes, image.cubin);
  }
  std::string header;
  appendString(header, digest(bytes));
  MOE_TRY(moert::writeFileAtomically(path, {header, bytes}));

  llvm::CachePruningPolicy policy;
  policy.Expiration = std::chrono::hours(30 * 24);
  policy.MaxSizeBytes = uint64_t{1} << 30;
  llvm::pruneCache(folder, policy);
  return {};
}
