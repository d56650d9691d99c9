//===- Checkpoint.cpp - Weights in safetensors files ----------------------===//

#include "MoeRuntime/Checkpoint.h"

#include "MoeRuntime/Json.h"
#include "Safetensors.h"
#include "Shape.h"

#include <filesystem>
#include <mutex>
#include <set>
#include <unordered_map>

using namespace moert;
namespace fs = std::filesystem;

static constexpr const char *kSingleName = "model.safetensors";
static constexpr const char *kIndexName = "model.safetensors.index.json";
/// A process usually has 1024 descriptors.
static constexpr size_t kMaxDescriptors = 256;

/// Which file holds each tensor, and the files opened so far.
class Checkpoint::Shards {
public:
  struct Location {
    const SafetensorsFile *file;
    const SafetensorsFile::Entry *entry;
  };

  explicit Shards(std::string path) : path(std::move(path)) {}

  Status addFile(const std::string &filePath);
  Status addIndex(const fs::path &indexPath);
  Result<Location> findRaw(const std::string &name);
  /// These take only tensors of our types.
  Result<Location> find(const std::string &name);
  Result<Location> find(const std::string &name, const Shape &shape);

  const std::string path;
  /// Constant once the checkpoint is open.
  std::map<std::string, std::string> fileOfTensor;

private:
  Result<const SafetensorsFile *> openOnce(const std::string &filePath);

  std::mutex mutex;
  std::map<std::string, SafetensorsFile> openFiles;
  /// Which of the open files hold each tensor, whatever the index says.
  std::unordered_multimap<std::string_view, const SafetensorsFile *> holders;
};

Result<const SafetensorsFile *>
Checkpoint::Shards::openOnce(const std::string &filePath) {
  auto found = openFiles.find(filePath);
  if (found != openFiles.end())
    return &found->second;
  MOE_ASSIGN(SafetensorsFile file, SafetensorsFile::open(filePath));
  if (openFiles.size() >= kMaxDescriptors)
    file.closeBetweenReads();
  const SafetensorsFile *opened =
      &openFiles.emplace(filePath, std::move(file)).first->second;
  for (const auto &entry : opened->getEntries())
    holders.emplace(entry.first, opened);
  return opened;
}

Status Checkpoint::Shards::addFile(const std::string &filePath) {
  MOE_ASSIGN(const SafetensorsFile *file, openOnce(filePath));
  for (const auto &entry : file->getEntries())
    fileOfTensor.emplace(entry.first, filePath);
  return {};
}

/// Judges the spelling alone: in a Hugging Face cache every shard is a link to
/// a file outside the folder.
static bool staysInFolder(const std::string &name) {
  fs::path relative(name);
  return !name.empty() && name.find('\0') == std::string::npos &&
         relative.is_relative() &&
         std::find(relative.begin(), relative.end(), "..") == relative.end();
}

Status Checkpoint::Shards::addIndex(const fs::path &indexPath) {
  MOE_ASSIGN(nlohmann::json index, readJsonFile(indexPath, JsonSyntax::Strict));
  auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object())
    return fail(indexPath.string(), ": expected an object 'weight_map'");
  fs::path folder = indexPath.parent_path();
  for (const auto &[name, shard] : map->get_ref<nlohmann::json::object_t &>()) {
    if (!shard.is_string() || !staysInFolder(shard.get<std::string>()))
      return fail(indexPath.string(), ": expected the shard of tensor '", name,
                  "' to be a file within the folder, found ",
                  describeJson(shard));
    fs::path relative = fs::path(shard.get<std::string>()).lexically_normal();
    fileOfTensor.emplace(name, folder / relative);
  }
  return {};
}

/// True for a broken link too, so that the error is about that link.
static bool isListed(const fs::path &path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

Result<Checkpoint::Shards::Location>
Checkpoint::Shards::findRaw(const std::string &name) {
  auto found = fileOfTensor.find(name);
  if (found == fileOfTensor.end())
    return fail("'", path, "' has no tensor '", name, "'", kAdviceOnMismatch);
  std::lock_guard<std::mutex> lock(mutex);
  Result<const SafetensorsFile *> file = openOnce(found->second);
  if (!file.ok() && !isListed(found->second))
    return fail("the shard '", found->second,
                "' is missing; download it, as it holds tensor '", name, "'");
  if (!file.ok())
    return fail(file.error().message, " (the shard of tensor '", name, "')");
  auto stored = (*file)->getEntries().find(name);
  if (stored == (*file)->getEntries().end())
    return fail(
        "'", found->second, "' has no tensor '", name,
        "', though the index says so; download both from the same revision");
  for (auto [other, end] = holders.equal_range(name); other != end; ++other)
    if (other->second != *file)
      return fail("tensor '", name, "' is in both '", found->second, "' and '",
                  other->second->getPath(), "'");
  return Location{*file, &stored->second};
}

Result<Checkpoint::Shards::Location>
Checkpoint::Shards::find(const std::string &name) {
  MOE_ASSIGN(Location location, findRaw(name));
  if (location.entry->type)
    return location;
  return fail(
      location.file->find(name, /*ofIntegers=*/false).error().message,
      "; quantised weights need a 'quantization_config' in config.json");
}

Result<Checkpoint::Shards::Location>
Checkpoint::Shards::find(const std::string &name, const Shape &shape) {
  MOE_ASSIGN(Location location, find(name));
  MOE_TRY(checkWeightShape(location.file->getPath(), name, shape,
                           location.entry->shape));
  return location;
}

/// What to do about a file of weights in another format; null for other files.
static const char *adviseOnFormat(const fs::path &file) {
  fs::path extension = file.extension();
  if (extension == ".gguf")
    return "GGUF is not supported; download the model's safetensors release";
  if (extension == ".bin" || extension == ".pt" || extension == ".pth")
    return "PyTorch pickles are not supported; load the model with "
           "transformers and call save_pretrained to get safetensors";
  return nullptr;
}

static std::vector<fs::path> listSortedNames(const std::string &folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator file(folder, error), end; !error && file != end;
       file.increment(error))
    files.push_back(file->path().filename());
  std::sort(files.begin(), files.end());
  return files;
}

static Error explainMissingWeights(const std::string &folder) {
  Error missing =
      fail("'", folder, "' has neither ", kSingleName, " nor ", kIndexName);
  std::vector<fs::path> files = listSortedNames(folder);
  for (const fs::path &file : files)
    if (file.extension() == ".safetensors")
      return fail(missing.message, ", though it has ", file.string(),
                  "; download the index, or rename a lone file");
  for (const fs::path &file : files)
    if (const char *advice = adviseOnFormat(file))
      return fail(missing.message, ", only ", file.string(), ": ", advice);
  return fail(missing.message,
              "; download them, or name config.json to use random weights");
}

Result<std::unique_ptr<Checkpoint>> Checkpoint::open(const std::string &path) {
  auto shards = std::make_unique<Shards>(path);
  fs::path location(path);
  std::error_code ignored;
  if (!fs::is_directory(location, ignored)) {
    if (const char *advice = adviseOnFormat(location))
      return fail("cannot read '", path, "': ", advice);
    MOE_TRY(shards->addFile(path));
  } else if (isListed(location / kSingleName)) {
    MOE_TRY(shards->addFile(location / kSingleName));
  } else if (isListed(location / kIndexName)) {
    MOE_TRY(shards->addIndex(location / kIndexName));
  } else {
    return explainMissingWeights(path);
  }
  return std::unique_ptr<Checkpoint>(new Checkpoint(std::move(shards)));
}

bool Checkpoint::hasFilesIn(const std::string &folder) {
  for (const fs::path &file : listSortedNames(folder))
    if (const std::string &name = file.native();
        name.rfind("model", 0) == 0 && name.find(".safetensors") != name.npos)
      return true;
  return false;
}

std::vector<std::string> Checkpoint::listFiles(const std::string &folder) {
  fs::path location(folder);
  std::set<std::string> files{location / kSingleName, location / kIndexName};
  if (Shards shards(folder); shards.addIndex(location / kIndexName).ok())
    for (const auto &entry : shards.fileOfTensor)
      files.insert(entry.second);
  return {files.begin(), files.end()};
}

Checkpoint::Checkpoint(std::unique_ptr<Shards> shards)
    : shards(std::move(shards)) {}

Checkpoint::~Checkpoint() = default;

const std::string &Checkpoint::getPath() const { return shards->path; }

bool Checkpoint::contains(const std::string &name) const {
  return shards->fileOfTensor.count(name) != 0;
}

std::vector<std::string> Checkpoint::getNames(std::string_view prefix) const {
  std::vector<std::string> names;
  const auto &all = shards->fileOfTensor;
  for (auto entry = all.lower_bound(std::string(prefix));
       entry != all.end() &&
       entry->first.compare(0, prefix.size(), prefix) == 0;
       ++entry)
    names.push_back(entry->first);
  return names;
}

Result<StoredTensor> Checkpoint::describe(const std::string &name) const {
  MOE_ASSIGN(Shards::Location location, shards->find(name));
  return StoredTensor{*location.entry->type, location.entry->shape};
}

Result<Checkpoint::RawTensor>
Checkpoint::describeRaw(const std::string &name) const {
  MOE_ASSIGN(Shards::Location location, shards->findRaw(name));
  return RawTensor{location.entry->typeName, location.entry->shape};
}

Status Checkpoint::readRaw(const std::string &name, const Runs &runs,
                           void *into) const {
  if (runs.stride == runs.count && runs.numRuns > 1)
    return readRaw(name, {runs.first, runs.count * runs.numRuns, 1, 0}, into);
  MOE_ASSIGN(Shards::Location location, shards->findRaw(name));
  const SafetensorsFile::Entry &entry = *location.entry;
  for (int64_t run = 0; run < runs.numRuns; ++run) {
    int64_t first = runs.first + run * runs.stride;
    MOE_TRY(checkRange(name, {entry.end - entry.begin}, first, runs.count));
    MOE_TRY(
        location.file->readBytes(entry, first, runs.count,
                                 static_cast<char *>(into) + run * runs.count));
  }
  return {};
}

Status Checkpoint::check(const std::string &name, const Shape &shape) const {
  MOE_TRY(shards->find(name, shape));
  return {};
}

Status Checkpoint::readRuns(const std::string &name, const Shape &shape,
                            const Runs &runs, DType type, void *into) const {
  if (runs.stride == runs.count && runs.numRuns > 1)
    return read(name, shape, runs.first, runs.count * runs.numRuns, type, into);
  MOE_ASSIGN(Shards::Location location, shards->find(name, shape));
  MOE_TRY(location.file->find(name, isInteger(type)));
  for (int64_t run = 0; run < runs.numRuns; ++run) {
    int64_t first = runs.first + run * runs.stride;
    MOE_TRY(checkRange(name, shape, first, runs.count));
    MOE_TRY(location.file->read(name, *location.entry, first, runs.count, type,
                                static_cast<char *>(into) +
                                    run * runs.count * sizeOf(type)));
  }
  return {};
}
