//===- Opener.h - Checking a matrix's tensors against a scheme --*- C++ -*-===//

#ifndef RUNTIME_HOST_QUANTISED_OPENER_H
#define RUNTIME_HOST_QUANTISED_OPENER_H

#include "Formats.h"

namespace moert::quantised {

/// Only a stack can be `isTransposed`, which swaps the last two dimensions of
/// each of its tensors.
Result<Matrix> openAs(const Checkpoint &checkpoint, const Scheme &scheme,
                      const Parts &parts, bool isTransposed);

} // namespace moert::quantised

#endif // RUNTIME_HOST_QUANTISED_OPENER_H
