//===- HubCache.h - Models in the Hub's local cache -------------*- C++ -*-===//

#ifndef MOE_RUN_HUBCACHE_H
#define MOE_RUN_HUBCACHE_H

#include "MoeRuntime/Result.h"

namespace moerun {

/// For `OWNER/NAME` or `OWNER/NAME@REVISION`, unless that is a local path, the
/// model's folder in the Hub's cache. Anything else stays as it is.
moert::Result<std::string> resolveModel(const std::string &name);

} // namespace moerun

#endif // MOE_RUN_HUBCACHE_H
