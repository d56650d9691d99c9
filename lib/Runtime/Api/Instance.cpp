//===- Instance.cpp - A module on a device, for the C library -------------===//

#include "MoeRuntime/ThreadPool.h"
#include "MoeRuntime/WeightChecks.h"
#include "MoeRuntime/Weights.h"
#include "Runtime/Api/Api.h"
#include "Runtime/Api/Fork.h"
#include "Runtime/Api/GraphCache.h"
#include "Runtime/Cuda/Driver.h"

#include <mutex>
#include <set>

using namespace moert;
using namespace moert::api;

// NOLINTNEXTLINE(readability-identifier-naming): the C header names it.
struct moe_instance {
  moe_status open(int32_t deviceNumber);
  moe_status findPeers(const moe_instance_options &options, Peers &peers);
  Status compareModules() const;
  Status connect(const Status &opened);
  Status checkProcess() const;
  Status checkAligned(const void *memory, const char *what) const;
  int64_t getGroupTokens(const moe_forward_args &args) const {
    return data->manifest.mesh.splitsTokens ? args.group_tokens : args.tokens;
  }
  Status checkBuffers(const moe_forward_args &args) const;
  Status checkCapture(const moe_forward_args &args) const;

  std::shared_ptr<const ModuleData> data;
  int rank = 0;
  Turn turn;
  std::vector<void *> weights;
  /// Each is declared after what it uses.
  Module module;
  std::unique_ptr<Device> device;
  std::unique_ptr<Group> group;
  std::unique_ptr<Communicator> communicator;
  std::unique_ptr<Executor> executor;
  std::optional<GraphCache> graphs;
};

static Status checkRanks(const Manifest &manifest,
                         const moe_instance_options &options) {
  int size = manifest.mesh.getNumRanks();
  if (options.rank < 0 || options.rank >= size)
    return fail("expected a rank below the module's number of ranks (", size,
                "), found ", options.rank);
  if (size == 1 && (options.nccl_comm || options.all_gather))
    return fail("a module of one rank takes no nccl_comm or all_gather");
  if (size > 1 && !options.nccl_comm == !options.all_gather)
    return fail("a module of ", size,
                " ranks needs either nccl_comm or all_gather");
  return {};
}

moe_status moe_instance::open(int32_t deviceNumber) {
  if (data->isForGpu() != (deviceNumber != MOE_CPU))
    return report(MOE_UNSUPPORTED, fail("the module was compiled for ",
                                        data->isForGpu() ? "a GPU, not a CPU"
                                                         : "a CPU, not a GPU"));
  Result<Module> loaded = loadModule(data->image);
  MOE_REPORT(MOE_UNSUPPORTED, loaded);
  module = std::move(*loaded);
  weights.resize(data->weightOffsets.size());
  if (deviceNumber == MOE_CPU) {
    device = openCpu();
  } else {
    Result<int> count = countGpus();
    MOE_REPORT(MOE_DEVICE_ERROR, count);
    if (deviceNumber < 0 || deviceNumber >= *count)
      return refuse("there is no GPU ", deviceNumber, ": the last is ",
                    *count - 1);
    auto gpu = openGpu(deviceNumber);
    MOE_REPORT(MOE_DEVICE_ERROR, gpu);
    device = std::move(*gpu);
  }
  MOE_REPORT(MOE_UNSUPPORTED, device->checkCanRun(module.manifest));
  auto ready = device->load(module);
  MOE_REPORT(MOE_DEVICE_ERROR, ready);
  executor = std::move(*ready);
  if (data->isForGpu() && data->manifest.mesh.getNumRanks() == 1)
    graphs.emplace(**cuda::loadDriver(), module.manifest, *executor);
  return MOE_OK;
}

/// Finding its own bytes in their place shows a function that has done nothing,
/// or that numbers the ranks in another way.
static Status callAllGather(const moe_instance_options &options,
                            const void *own, void *all, size_t bytes) {
  char *place = static_cast<char *>(all) + options.rank * bytes;
  if (bytes > 0)
    *place = ~*static_cast<const char *>(own);
  if (int result =
          options.all_gather(options.all_gather_context, own, all, bytes))
    return fail("all_gather has returned ", result);
  if (std::memcmp(place, own, bytes) != 0)
    return fail(
        "all_gather has not put this rank's bytes in the place of rank ",
        options.rank);
  return {};
}

moe_status moe_instance::findPeers(const moe_instance_options &options,
                                   Peers &peers) {
  int size = data->manifest.mesh.getNumRanks();
  if (options.all_gather) {
    peers = {rank, size, [options](const void *own, void *all, size_t bytes) {
               return callAllGather(options, own, all, bytes);
             }};
    return MOE_OK;
  }
  Result<Peers> found = device->adoptNccl(options.nccl_comm);
  MOE_REPORT(MOE_INVALID_ARGUMENT, found);
  if (found->rank != rank || found->size != size)
    return refuse("expected nccl_comm to be rank ", rank, " of ", size,
                  ", found rank ", found->rank, " of ", found->size);
  peers = std::move(*found);
  return MOE_OK;
}

Status moe_instance::compareModules() const {
  const HostCode &host = data->image.host;
  // A manifest alone does not tell two activations or routing rules apart.
  MOE_ASSIGN(auto modules,
             group->shareWithAll("comparing modules",
                                 std::to_string(data->image.layerDigest) +
                                     &host.bytes[host.manifestOffset]));
  for (size_t other = 1; other < modules.size(); ++other)
    if (modules[other] != modules[0])
      return fail("rank ", other, " has another module than rank 0");
  return {};
}

/// A rank that could not open its device takes part until the others know.
Status moe_instance::connect(const Status &opened) {
  MOE_TRY(group->agree("creating an instance", opened));
  MOE_TRY(compareModules());
  MOE_ASSIGN(auto hosts, group->findHosts());
  if (data->manifest.getSymmetricBytes() > 0 &&
      std::set(hosts.begin(), hosts.end()).size() > 1)
    return fail("the module uses peer memory, but its ranks are on several "
                "hosts; compile it with --ranks-per-node or --no-peer-memory");
  MOE_ASSIGN(bool sharesDevice, group->sharesDevice(device->getInfo().place));
  MOE_ASSIGN(communicator, data->manifest.usesCollectives
                               ? device->connect(*group, sharesDevice)
                               : device->connectForPeerMemory(*group));
  return executor->connect(*communicator);
}

moe_status moe_instance_create(const moe_module *module,
                               const moe_instance_options *options,
                               moe_instance **instance) {
  if (!module || !instance)
    return refuse(
        "moe_instance_create needs a module and a place for the instance");
  *instance = nullptr;
  MOE_REPORT(MOE_INVALID_ARGUMENT, checkInput(options, "moe_instance_options"));
  MOE_REPORT(MOE_INVALID_ARGUMENT,
             checkRanks(module->data->manifest, *options));

  cuda::ContextKeeper keeper(module->data->isForGpu());
  auto made = std::make_unique<moe_instance>();
  made->data = module->data;
  made->rank = options->rank;
  moe_status opened = made->open(options->device);
  if (options->all_gather || (options->nccl_comm && made->device)) {
    Status own = opened == MOE_OK ? Status() : fail(moe_last_error());
    Peers peers;
    if (moe_status found = made->findPeers(*options, peers); found != MOE_OK)
      return found;
    made->group = makeGroup(std::move(peers));
    MOE_REPORT(opened == MOE_OK ? MOE_DEVICE_ERROR : opened,
               made->connect(own));
  }
  if (opened == MOE_OK)
    *instance = made.release();
  return opened;
}

Status moe_instance::checkProcess() const {
  if (turn.isInherited() && (data->isForGpu() || group))
    return fail("the child of a fork cannot use its parent's instance ",
                group ? "of several ranks" : "on a GPU");
  return {};
}

void moe_instance_destroy(moe_instance *instance) {
  if (!instance || !instance->checkProcess().ok())
    return;
  cuda::ContextKeeper keeper(instance->data->isForGpu());
  // If the driver has been shut down, its resources are gone with it.
  (void)instance->device->select(std::nullopt);
  delete instance;
}

Status moe_instance::checkAligned(const void *memory, const char *what) const {
  size_t alignment = data->isForGpu() ? 256 : 64;
  if (!memory || reinterpret_cast<uintptr_t>(memory) % alignment != 0)
    return fail("expected the ", what, " at a multiple of ", alignment,
                " bytes, found the address ", memory);
  return {};
}

static std::optional<int64_t> getNumber(int64_t layer) {
  return layer == MOE_COMPILED_LAYER ? std::nullopt : std::optional(layer);
}

/// With the names of that layer's tensors.
static Result<Manifest> readManifest(const ModuleData &data, int64_t layer) {
  if (layer < MOE_COMPILED_LAYER)
    return fail("expected a layer of 0 or more, found ", layer);
  return data.image.readManifest(getNumber(layer));
}

moe_status moe_compare_weights(moe_instance *instance, const moe_source *source,
                               int64_t layer) {
  if (!instance || !source)
    return refuse("moe_compare_weights needs an instance and a source");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkProcess());
  Result<Manifest> manifest = readManifest(*instance->data, layer);
  MOE_REPORT(MOE_INVALID_ARGUMENT, manifest);
  if (!instance->group)
    return MOE_OK;
  std::lock_guard<Turn> lock(instance->turn);
  auto delay = delayForks();
  cuda::ContextKeeper keeper(instance->data->isForGpu());
  MOE_REPORT(MOE_DEVICE_ERROR, instance->device->select(std::nullopt));
  // Instances that share an all_gather can meet each other here.
  MOE_REPORT(MOE_DEVICE_ERROR, instance->compareModules());
  MOE_REPORT(MOE_BAD_WEIGHTS,
             compareWeights(*instance->group, *manifest, *source->tensors));
  return MOE_OK;
}

moe_status moe_load_weights(moe_instance *instance, const moe_source *source,
                            int64_t layer, void *weights, size_t weightBytes) {
  if (!instance || !source)
    return refuse("moe_load_weights needs an instance and a source");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkProcess());
  const ModuleData &data = *instance->data;
  if (!data.manifest.parameters.empty())
    return refuse(
        "the module reads its weights from parameters, so it loads none");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkAligned(weights, "weights"));
  if (weightBytes < data.weightBytes)
    return refuse("the weights take ", data.weightBytes, " bytes, and ",
                  weightBytes, " were given");
  Result<Manifest> manifest = readManifest(data, layer);
  MOE_REPORT(MOE_INVALID_ARGUMENT, manifest);

  std::lock_guard<Turn> lock(instance->turn);
  // A source opens its files as they are needed, which a child cannot resume.
  auto delay = delayForks();
  if (source->description)
    MOE_REPORT(MOE_BAD_WEIGHTS,
               data.checkConfig(*source->description, getNumber(layer)));
  MOE_REPORT(MOE_BAD_WEIGHTS, data.checkTables(*manifest, *source->tensors));
  cuda::ContextKeeper keeper(data.isForGpu());
  Device &device = *instance->device;
  MOE_REPORT(MOE_DEVICE_ERROR, device.select(std::nullopt));
  // This tells memory that the device cannot reach from faults in the source.
  char byte = 0;
  MOE_REPORT(MOE_DEVICE_ERROR, device.download(&byte, weights, 1));
  MOE_REPORT(MOE_DEVICE_ERROR, device.upload(weights, &byte, 1));
  MOE_REPORT(MOE_BAD_WEIGHTS,
             Weights::load(*manifest, instance->rank, *source->tensors, device,
                           {/*placement=*/nullptr, weights}));
  // An upload may return before it lands, and the caller's streams would not
  // wait for it. A download does.
  MOE_REPORT(MOE_DEVICE_ERROR, device.download(&byte, weights, 1));
  return MOE_OK;
}

moe_status moe_count_weight_bytes(moe_instance *instance, const void *weights,
                                  size_t *usedBytes) {
  if (!instance || !usedBytes)
    return refuse(
        "moe_count_weight_bytes needs an instance and a place for the count");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkProcess());
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkAligned(weights, "weights"));
  const ModuleData &data = *instance->data;
  std::lock_guard<Turn> lock(instance->turn);
  cuda::ContextKeeper keeper(data.isForGpu());
  MOE_REPORT(MOE_DEVICE_ERROR, instance->device->select(std::nullopt));
  Result<size_t> used =
      countUsedBytes(data.manifest.weights, *instance->device, weights);
  MOE_REPORT(MOE_BAD_WEIGHTS, used);
  *usedBytes = *used;
  return MOE_OK;
}

static moe_status runTask(moe_instance *instance, Task task,
                          void *const *parameters, void *stream) {
  if (!instance)
    return refuse("the instance is NULL");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkProcess());
  const ModuleData &data = *instance->data;
  const std::vector<Task> &tasks = data.manifest.tasks;
  if (std::find(tasks.begin(), tasks.end(), task) == tasks.end())
    return refuse(
        tasks.empty()
            ? "the module has no parameters to pack"
            : "the module quantises its weights, so it cannot unpack them");
  if (stream && !data.isForGpu())
    return refuse("a module for a CPU takes no stream");
  MOE_REPORT(MOE_INVALID_ARGUMENT, data.checkParameters(task, parameters));
  std::lock_guard<Turn> lock(instance->turn);
  cuda::ContextKeeper keeper(data.isForGpu());
  MOE_REPORT(MOE_DEVICE_ERROR, instance->device->select(stream));
  MOE_REPORT(MOE_DEVICE_ERROR, instance->executor->run(task, parameters));
  return MOE_OK;
}

moe_status moe_pack_weights(moe_instance *instance, void *const *parameters,
                            void *stream) {
  return runTask(instance, Task::Pack, parameters, stream);
}

moe_status moe_unpack_weights(moe_instance *instance, void *const *parameters,
                              void *stream) {
  return runTask(instance, Task::Unpack, parameters, stream);
}

moe_status moe_limit_threads(int32_t count) {
  if (count < 0)
    return refuse("expected a limit of 0 or more threads, found ", count);
  limitWorkers(count);
  return MOE_OK;
}

Status moe_instance::checkBuffers(const moe_forward_args &args) const {
  const Manifest &manifest = data->manifest;
  int64_t most = getGroupTokens(args);
  if (args.stream && !data->isForGpu())
    return fail("a module for a CPU takes no stream");
  if (most <= 0)
    return {};
  MOE_TRY(data->checkParameters(Task::Forward, args.parameters, &args));
  if (manifest.parameters.empty())
    MOE_TRY(checkAligned(args.weights, "weights"));
  size_t needed = data->getRequirements(most).workspace_bytes;
  if (args.workspace_bytes < needed)
    return fail(most, " tokens need a workspace of ", needed, " bytes, and ",
                args.workspace_bytes, " were given");
  if (needed > 0)
    MOE_TRY(checkAligned(args.workspace, "workspace"));
  for (size_t i = 0; i < manifest.inputs.size() && args.tokens > 0; ++i)
    if (!args.inputs[i])
      return fail("the input '", manifest.inputs[i].name, "' is NULL");
  for (size_t i = 0; i < manifest.outputs.size() && args.tokens > 0; ++i)
    if (!args.outputs[i])
      return fail("the output '", manifest.outputs[i].name, "' is NULL");
  return {};
}

Status moe_instance::checkCapture(const moe_forward_args &args) const {
  int64_t most = getGroupTokens(args);
  if (most > 0 && data->isForGpu() && !data->manifest.isCapturable(most) &&
      (*cuda::loadDriver())->isCapturing(args.stream))
    return fail("a CUDA graph cannot capture a forward of ", most,
                " tokens, as all-to-all reads its counts back; compile the "
                "module with --capturable");
  return {};
}

moe_status moe_forward(moe_instance *instance, const moe_forward_args *given) {
  if (!instance)
    return refuse("the instance is NULL");
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkProcess());
  MOE_REPORT(MOE_INVALID_ARGUMENT, checkInput(given, "moe_forward_args"));
  const moe_forward_args whole = complete(given);
  const moe_forward_args *args = &whole;
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkBuffers(*args));
  ForwardArguments arguments{args->tokens,
                             args->inputs,
                             args->outputs,
                             args->group_tokens,
                             args->workspace,
                             args->parameters ? args->parameters
                                              : instance->weights.data()};
  MOE_REPORT(MOE_INVALID_ARGUMENT,
             instance->executor->checkArguments(arguments));

  const ModuleData &data = *instance->data;
  std::lock_guard<Turn> lock(instance->turn);
  auto *packed = static_cast<char *>(const_cast<void *>(args->weights));
  for (size_t i = 0; i < data.weightOffsets.size() && packed; ++i)
    instance->weights[i] = packed + data.weightOffsets[i];
  cuda::ContextKeeper keeper(data.isForGpu());
  MOE_REPORT(MOE_DEVICE_ERROR, instance->device->select(args->stream));
  MOE_REPORT(MOE_INVALID_ARGUMENT, instance->checkCapture(*args));
  if (instance->graphs && instance->graphs->tryLaunch(*args, arguments))
    return MOE_OK;
  MOE_REPORT(MOE_DEVICE_ERROR, instance->executor->forward(arguments));
  return MOE_OK;
}
