//===- Formats.h - How each quantised format stores a matrix ----*- C++ -*-===//

#ifndef RUNTIME_HOST_QUANTISED_FORMATS_H
#define RUNTIME_HOST_QUANTISED_FORMATS_H

#include "Matrix.h"
#include "MoeRuntime/Quantisation.h"
#include "Parts.h"

namespace moert::quantised {

struct Format {
  Scheme::Method method;
  Naming naming;
  std::string_view valuesType;
  Storage values{Number::Quantised};
  /// Whether integers are stored with half their range added, and not in two's
  /// complement.
  bool isOffset = false;
  Storage zeros{Number::Quantised, Storage::OfRows};
};

const Format &getFormat(Scheme::Method method);

/// A tensor's readings: as matrices of `[out, in]`, and of `[in, out]`. A stack
/// has both if its scales suit both, and they then give the same floats.
struct Readings {
  std::optional<Matrix> plain, transposed;

  const Matrix &getAny() const { return plain ? *plain : *transposed; }
};

/// Finds the module's scheme, and checks the parts against it and each other.
Result<Readings> openMatrix(const Checkpoint &checkpoint,
                            const std::optional<Quantisation> &quantisation,
                            const Parts &parts);

} // namespace moert::quantised

#endif // RUNTIME_HOST_QUANTISED_FORMATS_H
