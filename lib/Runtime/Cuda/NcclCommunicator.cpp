//===- NcclCommunicator.cpp - Collectives on GPUs -------------------------===//
//
// NCCL works on a stream of its own, so that kernels can run beside it. That
// stream has the whole GPU, so in a green context NCCL takes the caller's.
//
//===----------------------------------------------------------------------===//

#include "Runtime/Cuda/Nccl.h"
#include "Runtime/Cuda/PeerCommunicator.h"
#include "Runtime/Cuda/SharedGpu.h"

#include <array>
#include <unistd.h>

using namespace moert;
using namespace moert::cuda;

namespace {

class NcclCommunicator : public PeerCommunicator {
public:
  NcclCommunicator(Device &device, Stream &main, Group &group, const Nccl &nccl)
      : PeerCommunicator(device, main, group), nccl(nccl) {}
  ~NcclCommunicator() override;

  Status join(Handle given);
  Status start(const Collective &collective) override;
  Status await(int half) override;

private:
  Status check(int result, const char *doing);
  Status finish(int result, const char *doing) {
    return check(nccl.finish(result, communicator, &group), doing);
  }
  /// The stream of the collectives.
  Handle getLane() const { return main.isForeign ? main.handle : side; }
  /// Marks the work on `stream` so far, and makes later work follow a mark.
  /// With one stream, neither is needed.
  Status mark(Handle event, Handle stream);
  Status follow(Handle stream, Handle event);
  Status create();
  Status enqueue(const Collective &collective, const Transfer &transfer);

  const Nccl &nccl;
  Handle side = nullptr;
  Handle lastKernel = nullptr;
  std::array<Handle, kNumHalves> lastCollectives{};
  Handle communicator = nullptr;
  bool ownsCommunicator = false;
};

} // namespace

/// Work in progress is no failure. Only `finish` waits for it.
Status NcclCommunicator::check(int result, const char *doing) {
  if (result == 0)
    return {};
  if (result == kNcclInProgress)
    return group.check();
  // If another rank's end is the cause, that is the better message.
  usleep(300000);
  MOE_TRY(group.check());
  return fail("NCCL error ", result, " while ", doing, ": ",
              nccl.getErrorString(result));
}

Status NcclCommunicator::create() {
  NcclId id{};
  MOE_TRY(group.agree(
      "naming a communicator",
      check(getRank() == 0 ? nccl.getUniqueId(&id) : 0, "starting")));
  MOE_ASSIGN(auto ids, group.shareWithAll("starting NCCL",
                                          std::string(id.bytes, sizeof(id))));
  ids[0].copy(id.bytes, sizeof(id));
  Status connected = finish(
      nccl.initRank(&communicator, getSize(), id, getRank()), "connecting");
  ownsCommunicator = connected.ok();
  // A non-blocking communicator exists even if it never connects.
  if (!connected.ok() && communicator)
    nccl.abort(communicator);
  return connected;
}

Status NcclCommunicator::join(Handle given) {
  MOE_TRY(open());
  MOE_TRY(driver.check(driver.createStream(&side, kNonBlocking), "connecting"));
  for (Handle *made :
       {&lastKernel, &lastCollectives.front(), &lastCollectives.back()})
    MOE_TRY(
        driver.check(driver.createEvent(made, kWithoutTiming), "connecting"));
  communicator = given;
  if (!given)
    MOE_TRY(create());
  main.watch = [this]() -> Status {
    MOE_TRY(group.check());
    int result = 0;
    MOE_TRY(check(nccl.getAsyncError(communicator, &result), "waiting"));
    return check(result, "waiting");
  };
  return {};
}

NcclCommunicator::~NcclCommunicator() {
  // Destroying waits for collectives, which a stopped rank never ends.
  if (!group.check().ok())
    return;
  if (ownsCommunicator)
    nccl.destroy(communicator);
  for (Handle made :
       {lastKernel, lastCollectives.front(), lastCollectives.back()})
    if (made)
      driver.destroyEvent(made);
  if (side)
    driver.destroyStream(side);
}

Status NcclCommunicator::mark(Handle event, Handle stream) {
  return driver.check(main.isForeign ? 0 : driver.recordEvent(event, stream),
                      "ordering streams");
}

Status NcclCommunicator::follow(Handle stream, Handle event) {
  return driver.check(main.isForeign ? 0 : driver.orderAfter(stream, event, 0),
                      "ordering streams");
}

Status NcclCommunicator::enqueue(const Collective &collective,
                                 const Transfer &transfer) {
  auto type = static_cast<DType>(transfer.type);
  NcclType narrow = type == DType::BF16 ? kNcclBF16 : kNcclF16;
  size_t rowBytes = getRowBytes(transfer);
  Handle lane = getLane();
  if (collective.kind == CollectiveKind::AllGather)
    return check(nccl.allGather(transfer.source, transfer.target,
                                collective.rows * rowBytes, kNcclBytes,
                                communicator, lane),
                 "gathering");
  if (collective.kind != CollectiveKind::AllToAll) {
    auto *reduce = collective.kind == CollectiveKind::AllReduce
                       ? nccl.allReduce
                       : nccl.reduceScatter;
    return check(reduce(transfer.source, transfer.target,
                        collective.rows * transfer.rowElements,
                        type == DType::F32 ? kNcclF32 : narrow, kNcclSum,
                        communicator, lane),
                 "reducing");
  }
  const auto *from = static_cast<const char *>(transfer.source);
  auto *to = static_cast<char *>(transfer.target);
  for (int rank = 0; rank < getSize(); ++rank) {
    // Both ends know a count, so both skip an empty message.
    size_t out = collective.outgoing[rank] * rowBytes;
    size_t in = collective.incoming[rank] * rowBytes;
    if (out > 0)
      MOE_TRY(check(nccl.send(from, out, kNcclBytes, rank, communicator, lane),
                    "sending"));
    if (in > 0)
      MOE_TRY(check(nccl.receive(to, in, kNcclBytes, rank, communicator, lane),
                    "receiving"));
    from += out;
    to += in;
  }
  return {};
}

Status NcclCommunicator::start(const Collective &collective) {
  group.advance();
  // The caller may have left a call of its own in progress.
  MOE_TRY(finish(0, "starting a collective"));
  MOE_TRY(mark(lastKernel, main.handle));
  MOE_TRY(follow(getLane(), lastKernel));
  MOE_TRY(check(nccl.groupStart(), "starting a collective"));
  Status status;
  for (int32_t i = 0; i < collective.numTransfers && status.ok(); ++i)
    status = enqueue(collective, collective.transfers[i]);
  Status ended = finish(nccl.groupEnd(), "starting a collective");
  MOE_TRY(status);
  MOE_TRY(ended);
  return mark(lastCollectives[collective.half], getLane());
}

Status NcclCommunicator::await(int half) {
  return follow(main.handle, lastCollectives[half]);
}

Result<std::unique_ptr<Communicator>>
cuda::connectWithNccl(Device &device, Stream &stream, Group &group,
                      bool sharesDevice, Handle given) {
  std::optional<SharedGpuSettings> settings;
  if (sharesDevice && !given) {
    MOE_ASSIGN(auto hosts, group.findHosts());
    settings.emplace(hosts, group.getRank());
  }
  Result<const Nccl *> nccl = loadNccl();
  MOE_TRY(group.agree("loading NCCL", nccl.getStatus()));
  auto communicator =
      std::make_unique<NcclCommunicator>(device, stream, group, **nccl);
  MOE_TRY(communicator->join(given));
  return communicator;
}

Result<Peers> cuda::findNcclPeers(Device &device, int ordinal,
                                  const Stream &stream, Handle communicator) {
  MOE_ASSIGN(const Nccl *nccl, loadNccl());
  auto check = [nccl](int result) {
    return result == 0
               ? Status()
               : fail("NCCL error ", result, " in the given communicator: ",
                      nccl->getErrorString(result));
  };
  MOE_TRY(check(nccl->finish(0, communicator)));
  int itsDevice = 0;
  MOE_TRY(check(nccl->getDevice(communicator, &itsDevice)));
  if (itsDevice != ordinal)
    return fail("expected nccl_comm to be on GPU ", ordinal, ", found GPU ",
                itsDevice);
  Peers peers;
  MOE_TRY(check(nccl->getRank(communicator, &peers.rank)));
  MOE_TRY(check(nccl->getSize(communicator, &peers.size)));
  // The device's own stream is in order with its copies.
  peers.gather = [=, &device, own = stream.handle, size = peers.size](
                     const void *from, void *to, size_t bytes) -> Status {
    MOE_ASSIGN(Buffer part, device.allocate(bytes, "a message"));
    MOE_ASSIGN(Buffer all, device.allocate(size * bytes, "messages"));
    MOE_TRY(device.upload(part.get(), from, bytes));
    MOE_TRY(check(nccl->finish(0, communicator)));
    MOE_TRY(check(nccl->groupStart()));
    int result = nccl->allGather(part.get(), all.get(), bytes, kNcclBytes,
                                 communicator, own);
    MOE_TRY(check(nccl->finish(nccl->groupEnd(), communicator)));
    MOE_TRY(check(nccl->finish(result, communicator)));
    return device.download(to, all.get(), size * bytes);
  };
  return peers;
}
