//===- Links.cpp - A model of traffic between ranks -----------------------===//
//
// Bytes are those that a rank sends, with rings for the reductions and gathers.
// Times come from the machine's figures. Only the protocol of peer memory has
// been measured.
//
//===----------------------------------------------------------------------===//

#include "Transforms/Sharding/Links.h"

#include <cmath>

using namespace mlir;
using namespace mlir::moe;

/// The shares of a link's peak that a ring and an all-to-all reach. The second
/// is 200 of 450 GB/s, as published for expert exchange between H100s.
constexpr double kRingShare = 0.8;
constexpr double kPairwiseShare = 0.45;
constexpr double kNetworkShare = 0.9;
/// The host waits for the GPU, reads the counts and launches again.
constexpr double kReadBackMicroseconds = 20;

static double logChoose(double n, double k) {
  return std::lgamma(n + 1) - std::lgamma(k + 1) - std::lgamma(n - k + 1);
}

/// The chance that `drawn` of `all` things hold just `count` of `marked` ones.
static double getChance(double all, double marked, double drawn, double count) {
  if (count > marked || drawn - count > all - marked)
    return 0;
  return std::exp(logChoose(marked, count) +
                  logChoose(all - marked, drawn - count) -
                  logChoose(all, drawn));
}

double moe::estimateDestinations(SendOp send) {
  MeshAttr mesh = getMesh(send);
  double slots = send.getSlots();
  double topK = getWidth(send.getIds().getType());
  double experts = slots * mesh.getEp();
  double groups = 1;
  double kept = 1;
  if (auto route = send.getIds().getDefiningOp<RouteOp>()) {
    experts = getWidth(route.getLogits().getType());
    if (GroupsAttr limit = route.getGroupsAttr(); limit && !route.getGiven())
      std::tie(groups, kept) = std::pair(limit.getCount(), limit.getKeep());
  }
  double size = experts / groups;
  double positions = 0;
  for (int64_t position = 0; position < mesh.getEp(); ++position) {
    double held = std::clamp(experts - position * slots, 0.0, slots);
    double touched = std::ceil(held / size);
    for (int count = 1; count <= std::min(touched, kept); ++count)
      positions += getChance(groups, touched, kept, count) *
                   (1 - getChance(kept * size, count * held / touched,
                                  std::min(topK, kept * size), 0));
  }
  return positions * mesh.getTp();
}

namespace {
struct Links {
  const Machine &machine;
  double ranks;
  double local = std::min(ranks, machine.ranksPerNode);
  double nodes = std::ceil(ranks / local);

  /// Rings go through all of a node's network cards at once.
  double timeRing(double bytes) const {
    double rate = machine.linkGbps * kRingShare;
    if (nodes > 1)
      rate = std::min(rate, machine.networkGbps * kNetworkShare * local);
    return machine.linkLatencyUs + machine.networkLatencyUs * std::log2(nodes) +
           bytes / rate / 1e3;
  }

  double timeBytes(double bytes) const {
    double near = (local - 1) / (ranks - 1);
    return bytes / 1e3 *
           std::max(near / (machine.linkGbps * kPairwiseShare),
                    (1 - near) / (machine.networkGbps * kNetworkShare));
  }

  double timePairwise(double bytes) const {
    return (nodes > 1 ? machine.networkLatencyUs : machine.linkLatencyUs) +
           timeBytes(bytes);
  }

  /// All ranks signal through peer memory, and wait. The constants are fitted
  /// to `bench.latency` on an H100, and scale with a machine's latency.
  double timeSignals() const {
    constexpr double kMicroseconds = 1.0;
    constexpr double kMicrosecondsPerDoubling = 1.2;
    constexpr double kH100LinkLatency = 8;
    return (kMicroseconds + kMicrosecondsPerDoubling * std::log2(ranks)) *
           machine.linkLatencyUs / kH100LinkLatency;
  }
};
} // namespace

LinkCost moe::estimateExchange(SendOp send, Dispatcher dispatcher,
                               int64_t numTokens, const Machine &machine) {
  Links links{machine, static_cast<double>(getMesh(send).getNumRanks())};
  int64_t ids = getRowBytes(send.getIds());
  int64_t out = 0;
  int64_t back = 0;
  for (Value operand : send->getOperands())
    out += getRowBytes(operand);
  for (Operation *user : send.getTrip().getUsers())
    if (auto reply = dyn_cast<ReplyOp>(user))
      back += getRowBytes(reply);
  double places = (links.ranks - 1) * numTokens;
  double rows = places / links.ranks * estimateDestinations(send);

  LinkCost cost;
  if (dispatcher == Dispatcher::AllGather) {
    cost.traffic.fixedBytes = places * (out + back);
    cost.overlappable = links.timeRing(places * out);
    cost.back = links.timeRing(places * back);
  } else if (dispatcher == Dispatcher::AllToAll) {
    cost.traffic = {(links.ranks - 1) * sizeof(int32_t), rows, out + back};
    cost.microseconds = links.timePairwise(0) + kReadBackMicroseconds;
    cost.overlappable = links.timePairwise(rows * out);
    cost.back = links.timePairwise(rows * back);
  } else if (send.getPeerMemory()) {
    cost.traffic = {places * ids, rows, out - ids + back};
    // The kernel that writes the tokens takes as long as their transfer.
    cost.microseconds = links.timeBytes(rows * (out - ids) + places * ids);
    cost.overlappable = links.timeSignals();
    cost.back = links.timeBytes(rows * back) + links.timeSignals();
  } else {
    cost.traffic.fixedBytes = places * (out + back);
    cost.overlappable = links.timePairwise(places * out);
    cost.back = links.timePairwise(places * back);
  }
  cost.microseconds += cost.overlappable + cost.back;
  return cost;
}

LinkCost moe::estimateCollective(Operation *op, int64_t numTokens,
                                 const Machine &machine) {
  Links links{machine, static_cast<double>(getMesh(op).getNumRanks())};
  auto reduction = dyn_cast<AllReduceOp>(op);
  double toOthers = (links.ranks - 1) * getRowBytes(op->getOperand(0));
  double bytes = toOthers * numTokens;
  if (!reduction)
    return {{bytes}, links.timeRing(bytes)};
  if (reduction.usesPeerMemoryFor(numTokens))
    return {{bytes}, links.timeBytes(bytes) + links.timeSignals()};
  if (reduction.getOrdered()) {
    bytes = toOthers * std::ceil(numTokens / links.ranks);
    return {{2 * bytes}, links.timePairwise(bytes) + links.timeRing(bytes)};
  }
  bytes = std::floor(2 * bytes / links.ranks);
  return {{bytes}, links.timeRing(bytes)};
}

/// The inverse of `timeRing`. Noise may not make a figure negative.
Machine moe::fitLinks(Machine machine, int64_t numRanks, GatherTime small,
                      GatherTime large) {
  constexpr double kLeastMicroseconds = 0.1;
  Links links{machine, static_cast<double>(numRanks)};
  double gbps =
      (links.ranks - 1) * (large.bytesOfRank - small.bytesOfRank) / 1e3 /
      std::max(large.microseconds - small.microseconds, kLeastMicroseconds);
  double latency =
      small.microseconds - (links.ranks - 1) * small.bytesOfRank / 1e3 / gbps;
  if (links.nodes == 1) {
    machine.linkGbps = gbps / kRingShare;
    machine.linkLatencyUs = std::max(latency, kLeastMicroseconds);
    return machine;
  }
  machine.networkGbps = gbps / kNetworkShare / links.local;
  machine.networkLatencyUs =
      std::max(latency - machine.linkLatencyUs, kLeastMicroseconds) /
      std::log2(links.nodes);
  return machine;
}
