//===- RankGroup.cpp - The ranks that run one layer -----------------------===//

#include "MoeDialect/Execution/RankGroup.h"

#include "MoeRuntime/PeerAccess.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

using namespace mlir::moe;
using namespace mlir::moe::execution;
using moert::fail;

std::vector<int64_t> BatchLayout::shareOut(int64_t count) const {
  if (!rankTokens.empty())
    return rankTokens;
  std::vector<int64_t> shares(numRanks, count);
  for (int64_t rank = 0; rank < numRanks && splitsTokens; ++rank)
    shares[rank] = count / numRanks + (rank < count % numRanks);
  return shares;
}

Status RankGroup::findHosts() {
  if (!group)
    return {};
  MOE_ASSIGN(auto hosts, group->findHosts());
  localRank =
      std::count(hosts.begin(), hosts.begin() + getRank(), hosts[getRank()]);
  llvm::StringMap<int64_t> counts;
  for (const std::string &host : hosts)
    ++counts[host];
  for (const auto &[host, count] : counts)
    if (counts.size() > 1)
      ranksPerNode = ranksPerNode ? std::min(ranksPerNode, count) : count;
  return {};
}

Status RankGroup::findDevices(const moert::DeviceInfo &device) {
  if (!group)
    return {};
  MOE_ASSIGN(sharesDevice, group->sharesDevice(device.place));
  return {};
}

Status RankGroup::findPeerAccess(moert::Device *gpu) {
  if (!group || ranksPerNode > 0)
    return {};
  MOE_ASSIGN(lacksPeerAccess, moert::lacksPeerAccess(*group, gpu));
  return {};
}

MoeShardOptions RankGroup::restrict(MoeShardOptions sharding,
                                    bool isOnGpu) const {
  if (sharding.ranksPerNode == 0)
    sharding.ranksPerNode = ranksPerNode;
  if (group)
    sharding.peerMemory &= ranksPerNode == 0 && !lacksPeerAccess &&
                           (isOnGpu || group->sharesMemory());
  return sharding;
}

Status RankGroup::agreeOn(
    llvm::ArrayRef<std::pair<std::string, std::string>> settings) {
  if (!group)
    return {};
  std::string own;
  for (const auto &[name, value] : settings)
    own += value + '\0';
  MOE_ASSIGN(auto all, group->shareWithAll("comparing settings", own));
  auto ofFirst = llvm::to_vector(llvm::split(all[0], '\0'));
  for (auto [setting, first] : llvm::zip(settings, ofFirst))
    if (setting.second != first)
      return fail("its configuration differs from rank 0's: ", setting.first,
                  " is '", setting.second, "', and there '", first.str(), "'");
  return meet("agreeing on settings");
}

Status RankGroup::step(llvm::function_ref<Status()> steps) {
  if (!group)
    return steps();
  MOE_TRY(meet("starting a forward"));
  group->setStepping(true);
  MOE_TRY(steps());
  MOE_TRY(meet("ending a forward"));
  group->setStepping(false);
  return {};
}

Batch RankGroup::takeShare(const Batch &whole) const {
  std::vector<int64_t> shares = layout.shareOut(whole.getNumTokens());
  int64_t first =
      llvm::sum_of(llvm::ArrayRef(shares).take_front(getRank()), int64_t{0});
  return whole.cut(layout.splitsTokens ? first : 0, shares[getRank()]);
}

Status RankGroup::gather(const Batch &own, Batch &whole, bool comparesCopies) {
  std::vector<std::string> parts(group->getSize());
  bool isWhole = !layout.splitsTokens && layout.reduces;
  if (!isWhole || leads() || comparesCopies)
    parts[0] = own.getBytes();
  MOE_ASSIGN(parts, group->exchange("gathering the result", std::move(parts)));
  if (!leads())
    return {};
  for (auto [rank, part] : llvm::enumerate(parts))
    if (isWhole && comparesCopies && part != parts[0])
      return fail("rank ", rank,
                  " has other bits than rank 0 for the same tokens");

  std::vector<int64_t> shares = layout.shareOut(whole.getNumTokens());
  shares.resize(layout.splitsTokens ? shares.size() : 1);
  int64_t first = 0;
  for (auto [share, part] : llvm::zip(shares, parts)) {
    size_t offset = 0;
    for (moert::HostTensor &tensor : whole.tensors) {
      size_t rowBytes = tensor.shape.back() * sizeOf(tensor.type);
      offset += part.copy(reinterpret_cast<char *>(tensor.data.data()) +
                              first * rowBytes,
                          share * rowBytes, offset);
    }
    first += share;
  }
  // Each part starts with a term of the first result.
  if (moert::HostTensor &sum = whole.tensors[0]; !layout.reduces)
    moert::addUp(parts, sum.type, sum.data.size() / sizeOf(sum.type),
                 sum.data.data());
  return {};
}

template <typename Number>
Status RankGroup::addUp(std::vector<Number> &numbers) {
  if (!group)
    return {};
  std::string own(reinterpret_cast<char *>(numbers.data()),
                  numbers.size() * sizeof(Number));
  MOE_ASSIGN(auto all, group->shareWithAll("adding counts", own));
  llvm::fill(numbers, 0);
  std::vector<Number> terms(numbers.size());
  for (const std::string &bytes : all) {
    bytes.copy(reinterpret_cast<char *>(terms.data()), own.size());
    for (auto [number, term] : llvm::zip(numbers, terms))
      number += term;
  }
  return {};
}
template Status RankGroup::addUp(std::vector<int64_t> &);
template Status RankGroup::addUp(std::vector<double> &);
