//===- Streams.h - Work that a stream holds ---------------------*- C++ -*-===//

#ifndef SIMULATOR_STREAMS_H
#define SIMULATOR_STREAMS_H

#include <functional>
#include <vector>

namespace simulator {

using Work = std::function<void()>;

/// Work on a blocking stream runs at once, or goes into the graph that is being
/// captured. That on any other waits until a blocking one depends on it, which
/// is the latest that CUDA allows.
struct Stream {
  bool isBlocking;
  std::vector<Work> waiting;

  void add(Work work);
};

} // namespace simulator

#endif // SIMULATOR_STREAMS_H
