//===- OutputFile.h - Writing a file whole or not at all --------*- C++ -*-===//

#ifndef MOERUNTIME_HOST_OUTPUTFILE_H
#define MOERUNTIME_HOST_OUTPUTFILE_H

#include "MoeRuntime/Result.h"

namespace moert {

/// Fails if it is already clear that `writeFileAtomically` would.
Status checkWritable(const std::string &path);

} // namespace moert

#endif // MOERUNTIME_HOST_OUTPUTFILE_H
