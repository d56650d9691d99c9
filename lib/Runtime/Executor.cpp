//===- Executor.cpp - What every forward checks ---------------------------===//

#include "MoeRuntime/Device.h"

using namespace moert;

Status Executor::forward(const ForwardArguments &arguments) {
  const Manifest &manifest = module.manifest;
  if (arguments.numTokens < 0 || !manifest.findVariant(arguments.numTokens))
    return fail("the layer was compiled for 0 to ",
                manifest.variants.back().maxTokens, " tokens, not ",
                arguments.numTokens);
  if (arguments.numTokens == 0)
    return {};

  auto input = reinterpret_cast<uintptr_t>(arguments.input);
  auto output = reinterpret_cast<uintptr_t>(arguments.output);
  if (input % 16 != 0 || output % 16 != 0)
    return fail("the input and the output must be aligned to 16 bytes");
  if (input < output + manifest.output.getBytes(arguments.numTokens) &&
      output < input + manifest.input.getBytes(arguments.numTokens))
    return fail("the output must not overlap the input");
  return run(arguments);
}
