//===- moe_runtime.h - Running compiled MoE layers ----------------*- C -*-===//
//
// A module is a file that `moe-run --emit module` wrote. An instance is a
// module on one device, and runs any layer of that shape, given that layer's
// packed weights. The caller owns the weights, the workspace and all tensors.
// A module may instead have parameters: weights as the caller keeps them.
//
// Later versions only add to this header. A struct starts with its size: zero
// it, set `size` to its `sizeof`, and then set the fields that you need.
//
//===----------------------------------------------------------------------===//

#ifndef MOE_RUNTIME_H
#define MOE_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Later versions may add failures. `moe_last_error` names the cause.
typedef enum moe_status {
  MOE_OK = 0,
  /// The call was refused, and has done nothing.
  MOE_INVALID_ARGUMENT = 1,
  /// The file cannot be read, is no module, or is damaged.
  MOE_BAD_MODULE = 2,
  /// The module has a newer format, or is for another device.
  MOE_UNSUPPORTED = 3,
  /// A tensor cannot be read, is missing, or has the wrong shape or type; or
  /// the checkpoint's config.json describes another layer than the module.
  MOE_BAD_WEIGHTS = 4,
  /// The device, its driver or another rank has failed.
  MOE_DEVICE_ERROR = 5
} moe_status;

typedef enum moe_dtype {
  MOE_BF16 = 0,
  MOE_F16 = 1,
  MOE_F32 = 2,
  MOE_F64 = 3,
  MOE_I32 = 4,
  MOE_I64 = 5,
  /// Of a parameter, also any other type of 8 bits.
  MOE_I8 = 6
} moe_dtype;

/// The message of this thread's last failure; valid until its next one.
const char *moe_last_error(void);

/// The library's version, such as "0.1.0".
const char *moe_version(void);

/// Later calls from this thread use at most `count` threads of the host, with
/// itself among them. With 0, the default, they use one for each core that the
/// process may use, within its cgroup's CPU quota.
moe_status moe_limit_threads(int32_t count);

//===--- Modules ----------------------------------------------------------===//

/// Never changes, so any thread may use it.
typedef struct moe_module moe_module;

/// The most inputs, and the most outputs, that a module may have.
#define MOE_MAX_TENSORS 8

/// Reads the whole file, and needs no device. A module is code that will run:
/// open only those that you trust.
moe_status moe_module_open(const char *path, moe_module **module);

/// Its instances stay valid. Takes NULL, as all closing functions do.
void moe_module_close(moe_module *module);

typedef struct moe_module_info {
  size_t size;
  /// "cpu", or a GPU target such as "sm_90a" or "sm_80".
  const char *target;
  /// One rank's packed weights, for one layer. Compressed weights use less, as
  /// `moe_count_weight_bytes` tells once they are loaded.
  size_t weight_bytes;
  int32_t num_inputs;
  int32_t num_outputs;
  int32_t num_ranks;
  /// 1 if each rank has tokens of its own, 0 if all are given the same.
  int32_t splits_tokens;
  /// A longer forward runs in chunks of this many tokens, so cutting it at
  /// multiples of this changes no bit of the result.
  int64_t chunk_tokens;
  /// If there are any, `weight_bytes` is 0.
  int32_t num_parameters;
} moe_module_info;

moe_status moe_module_get_info(const moe_module *module, moe_module_info *info);

/// An input or an output: `width` packed values for each token.
typedef struct moe_tensor_info {
  size_t size;
  /// Lives as long as the module.
  const char *name;
  int64_t width;
  moe_dtype dtype;
} moe_tensor_info;

moe_status moe_module_get_input(const moe_module *module, int32_t index,
                                moe_tensor_info *info);
moe_status moe_module_get_output(const moe_module *module, int32_t index,
                                 moe_tensor_info *info);

/// The most parameters that a module may have.
#define MOE_MAX_PARAMETERS 32

/// A tensor of weights that the caller owns, and that kernels use where it is.
/// It is aligned to 16 bytes on a GPU, and to its elements on a CPU.
typedef struct moe_parameter_info {
  size_t size;
  /// Lives as long as the module. Any layer's number in it is 0.
  const char *name;
  moe_dtype dtype;
  int32_t num_dimensions;
  int64_t shape[3];
  /// In elements.
  int64_t strides[3];
  /// 1 if a forward takes it. If not, it is only packed and unpacked.
  int32_t is_in_forward;
} moe_parameter_info;

moe_status moe_module_get_parameter(const moe_module *module, int32_t index,
                                    moe_parameter_info *info);

/// What forwards of up to `tokens` tokens on any rank need.
typedef struct moe_requirements {
  size_t size;
  size_t workspace_bytes;
  /// 1 if a CUDA graph can capture all of them.
  int32_t capturable;
} moe_requirements;

/// The workspace has a bound, which `INT64_MAX` tokens give.
moe_status moe_module_get_requirements(const moe_module *module, int64_t tokens,
                                       moe_requirements *requirements);

//===--- Instances --------------------------------------------------------===//

/// Calls on one instance from several threads take turns. The child of a fork
/// can use those of one rank on a CPU, and is refused any other.
typedef struct moe_instance moe_instance;

#define MOE_CPU (-1)

/// Gives every rank all ranks' `bytes` bytes of host memory, in the ranks'
/// order, as `MPI_Allgather` does. Returns 0 once it has.
typedef int (*moe_all_gather)(void *context, const void *own, void *all,
                              size_t bytes);

typedef struct moe_instance_options {
  size_t size;
  /// `MOE_CPU`, or a CUDA device's number. Its primary context holds the code.
  int32_t device;
  /// The rest is for a module of several ranks, which needs `nccl_comm` or
  /// `all_gather`. Both must work until the instance is destroyed.
  int32_t rank;
  /// An `ncclComm_t` from libnccl.so.2, blocking or not. It stays the caller's.
  void *nccl_comm;
  /// On GPUs the instance makes its own NCCL communicator through this. On CPUs
  /// it carries the tokens too.
  moe_all_gather all_gather;
  void *all_gather_context;
} moe_instance_options;

/// Does all slow work, such as loading kernels and connecting. All ranks call
/// it together. No function here changes the thread's current CUDA context.
moe_status moe_instance_create(const moe_module *module,
                               const moe_instance_options *options,
                               moe_instance **instance);

/// Its forwards must have finished, and no graph of them may run again. All
/// ranks call it together, once they have destroyed such graphs: NCCL waits for
/// that.
void moe_instance_destroy(moe_instance *instance);

//===--- Weights ----------------------------------------------------------===//

/// Named tensors, laid out as in a checkpoint.
typedef struct moe_source moe_source;

/// `path` is a Hugging Face checkpoint's folder, or a safetensors file.
moe_status moe_source_open(const char *path, moe_source **source);

/// An empty source, for `moe_source_bind`.
moe_status moe_source_create(moe_source **source);

/// Adds a packed, row-major tensor in host memory, without copying it. `data`
/// must stay valid for as long as weights are loaded from `source`.
moe_status moe_source_bind(moe_source *source, const char *name,
                           moe_dtype dtype, const int64_t *shape,
                           int32_t num_dimensions, const void *data);

void moe_source_close(moe_source *source);

/// The layer that the module was compiled from.
#define MOE_COMPILED_LAYER (-1)

/// Gives all ranks `MOE_BAD_WEIGHTS` unless their sources have the same values
/// for the layer. Of a routed expert's matrices it compares samples. All ranks
/// call it together, while none of the instance's forwards is pending.
moe_status moe_compare_weights(moe_instance *instance, const moe_source *source,
                               int64_t layer);

/// Packs this rank's part of a layer's weights into `weights`, and waits for
/// that. Another `layer` than `MOE_COMPILED_LAYER` replaces the first number in
/// each tensor's name. Refuses a folder whose config.json gives that layer
/// another formula than the module's.
///
/// `weights` is `weight_bytes` of the device's memory that no pending work
/// uses, aligned to 256 bytes on a GPU and to 64 on a CPU. Its bytes may be
/// copied or stored, and serve any instance of the same module and rank.
moe_status moe_load_weights(moe_instance *instance, const moe_source *source,
                            int64_t layer, void *weights, size_t weight_bytes);

/// Gives how many of the bytes at `weights`, from the first on, the layer that
/// `moe_load_weights` put there uses. Only those need to be copied, stored, or
/// given to a forward.
moe_status moe_count_weight_bytes(moe_instance *instance, const void *weights,
                                  size_t *used_bytes);

/// Fills the parameter "packed", which has a row of bytes for each expert, from
/// those that are not in a forward. `parameters` has an address for each, in
/// the module's order; those that take no part may be NULL. On a GPU it
/// enqueues its kernels on `stream`, and a CUDA graph can capture them.
moe_status moe_pack_weights(moe_instance *instance, void *const *parameters,
                            void *stream);

/// The reverse, which gives back the original bits. A module that quantises as
/// it packs is refused.
moe_status moe_unpack_weights(moe_instance *instance, void *const *parameters,
                              void *stream);

//===--- Forwards ---------------------------------------------------------===//

/// All addresses are in the device's memory.
typedef struct moe_forward_args {
  size_t size;
  /// A `cudaStream_t` of the primary context or of a green one. NULL for the
  /// default stream, and on a CPU.
  void *stream;
  /// Any number, 0 included.
  int64_t tokens;
  /// With split tokens, the largest `tokens` of any rank. Otherwise unused.
  int64_t group_tokens;
  /// What `moe_load_weights` wrote. NULL if the module has parameters.
  const void *weights;
  /// Aligned as the weights are. It may hold garbage, and may serve any other
  /// work on the same stream between forwards.
  void *workspace;
  size_t workspace_bytes;
  /// Aligned to 16 bytes. An output must overlap no other tensor.
  const void *inputs[MOE_MAX_TENSORS];
  void *outputs[MOE_MAX_TENSORS];
  /// An array in host memory, with an address for each of the module's
  /// parameters. Those that are not in a forward may be NULL.
  void *const *parameters;
} moe_forward_args;

/// On a GPU, enqueues one forward on `args->stream` and allocates no buffers.
/// A forward that is not capturable waits for the stream, and is refused during
/// a capture. Buffers must outlive the enqueued work. The instance keeps CUDA
/// graphs of its forwards, to launch later ones. On a CPU, returns when the
/// forward has finished.
///
/// Every rank must call it, even with no tokens of its own. Forwards of an
/// instance of several ranks may use different streams, but a CUDA graph that
/// has captured one must not run at the same time as another.
moe_status moe_forward(moe_instance *instance, const moe_forward_args *args);

#ifdef __cplusplus
}
#endif

#endif // MOE_RUNTIME_H
