//===- Readers.h - Each writer's quantization_config ------------*- C++ -*-===//

#ifndef RUNTIME_HOST_QUANTISED_READERS_H
#define RUNTIME_HOST_QUANTISED_READERS_H

#include "MoeRuntime/Quantisation.h"
#include "Section.h"

namespace moert::quantised {

using Method = Scheme::Method;
using ZeroPoints = Scheme::ZeroPoints;
using Inputs = WeightFormat::Inputs;
using Patterns = Quantisation::Patterns;
using Rule = Quantisation::Rule;
using Rules = std::vector<Rule>;

/// `model` is the level of the configuration that may have `expert_dtype`.
Result<Rules> readFp8(const Section &section, const Section &model);
Result<Rules> readMxfp8(const Section &section);
Result<Rules> readW4aFp8(const Section &section);
Result<Rules> readCompressedTensors(const Section &section);
Result<Rules> readGptq(const Section &section);
Result<Rules> readAwq(const Section &section);
Result<Rules> readAutoRound(const Section &section);
/// Also the object in hf_quant_config.json.
Result<Rules> readModelOpt(const Section &section);

/// Whether GPTQ's zero points have the form of version 1.
Result<bool> isGptqV1(const Section &section);

/// Every projection.
inline Patterns getAll() { return {ModulePattern("Linear")}; }
Rule makeRule(Patterns targets, Result<Scheme> scheme);
/// Appends a list of modules' names, or of lists of them.
Status readPatterns(const Section &section, const char *key, Patterns &into);
/// The modules that are left out, under any writer's key.
Result<Patterns> readIgnored(const Section &section);
/// A rule that leaves those as floats, and then the `others`.
Result<Rules> addIgnored(const Section &section, Rules others);

Result<int64_t> readGroupSize(const Section &section,
                              const nlohmann::json &fallback = {});
Status readBlock(const Section &section, const char *key, Scheme &into);
/// The coarsest group of activations that kernels take and that spans no two
/// blocks; 0 if there is none.
int64_t findInputGroup(int64_t blockDepth);
/// OCP's microscaling FP8, of weights and activations.
Scheme getMxfp8();

} // namespace moert::quantised

#endif // RUNTIME_HOST_QUANTISED_READERS_H
