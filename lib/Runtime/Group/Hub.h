//===- Hub.h - What all ranks are connected to ------------------*- C++ -*-===//

#ifndef RUNTIME_GROUP_HUB_H
#define RUNTIME_GROUP_HUB_H

#include "MoeRuntime/Group.h"

namespace moert {

struct HubOutcome {
  Status status;
  /// The rank whose connection closed without a word, or -1.
  int deadRank = -1;
};

/// Serves `size` ranks until all have left or one has failed. They are at the
/// other ends of `sockets`, or connect to `listener` unless that is -1. Closes
/// all of these.
HubOutcome runHub(int size, double timeoutSeconds,
                  const std::vector<int> &sockets, int listener);

/// The rank at the other end of `socket` from a hub. It runs `atEnd` once it
/// has left.
Result<std::unique_ptr<Group>> makeMember(int rank, int size, int socket,
                                          double timeoutSeconds, bool isThread,
                                          std::function<void()> atEnd = {});

/// Accepts a connection; -1 if there is none, or it is another local user's.
int acceptRank(int listener);

} // namespace moert

#endif // RUNTIME_GROUP_HUB_H
