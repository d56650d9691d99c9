//===- TensorFiles.h - Batches in files -------------------------*- C++ -*-===//

#ifndef MOE_RUN_TENSORFILES_H
#define MOE_RUN_TENSORFILES_H

#include "Options.h"

namespace moerun {

/// The file of a layer's inputs in a folder of them.
std::string locateInputs(const std::string &folder, int64_t layer);

/// Reads `--input` and `--routing`, in the model's types.
Result<Batch> readBatch(const Options &options, const Model &model);

/// Whether `--routing` holds weights as well as ids.
Result<bool> hasRoutingWeights(const std::string &path);

/// Notes tensors that go unused, and a record of random tokens.
void noteInputs(const Model &model, const Options &options);

/// Those of `--output`. Any after them are for `--record-routing`.
inline size_t countWantedOutputs(const Options &options, const Model &model) {
  return model.numOwnOutputs + options.outputs.size();
}

/// Adds the files of `--output` and `--record-routing`.
Status addBatch(moert::OutputFiles &files, const Batch &outputs,
                const Options &options, const Model &model);

} // namespace moerun

#endif // MOE_RUN_TENSORFILES_H
