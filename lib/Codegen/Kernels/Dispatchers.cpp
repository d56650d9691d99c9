//===- Dispatchers.cpp - From send and reply to kernels -------------------===//
//
// With G the largest token count of any rank:
//
//   all_gather:  each rank's tokens, padded to G with ids of -1
//   all_to_all:  a sort of tokens by destination; its groups are what is sent
//   low_latency: token t of rank r has the place r G + t on every rank, and the
//                sum from rank r comes back to the same place
//
// In symmetric memory a forward has two exchanges of signals, and each shields
// the other's buffers: a rank that writes the next forward's tokens has seen
// every rank's reply, which follows that rank's last read of tokens, and so on.
//
//===----------------------------------------------------------------------===//

#include "Codegen/Builder/SymmetricMemory.h"
#include "Codegen/Kernels/Kernels.h"
#include "MoeRuntime/ModuleAbi.h"

using namespace mlir;
using namespace mlir::moe;
using Kind = vector::CombiningKind;

namespace {

class Exchange {
public:
  Exchange(HostFunction &host, SendOp op)
      : host(host), b(host.builder()), op(op),
        numRanks(host.mesh().getNumRanks()),
        tokens(host.numTokensOf(op.getIds())),
        group(host.groupTokensOf(op.getIds())),
        places{[group = group, n = numRanks] { return group.emit() * n; },
               group.max * numRanks} {}

  void send();
  void reply(ReplyOp reply);

private:
  Dispatcher getDispatcher() { return op.getDispatcherFor(group.max); }
  Value makeBuffer(Value like, int64_t numRows, bool isSymmetric = false);
  SmallVector<Value> makeOutboxes(int64_t numRows);
  SmallVector<Value> getInboxes();
  void forEachRun(const Extent &numRows, function_ref<void(const Run &)> body);
  void forEachOperand(const Run &run, unsigned first,
                      function_ref<void(unsigned, Value)> body);
  Val findDestinations(Val token, Val exists);
  void storeCompacted(Val values, Val keep, Value buffer, Val token);
  /// Whether the other half of a chunk should run while rows travel.
  bool yields() {
    return host.mayBeHalf() && getDispatcher() != Dispatcher::LowLatency;
  }
  void expect(Value pending);

  Plan sendToAll();
  Plan sendCounted();
  Plan sendToPlaces();
  void replyFromPlaces(ReplyOp reply);

  HostFunction &host;
  TileBuilder &b;
  SendOp op;
  int64_t numRanks;
  Extent tokens;
  Extent group;
  /// A row for each token that any rank may have.
  Extent places;
};

} // namespace

Value Exchange::makeBuffer(Value like, int64_t numRows, bool isSymmetric) {
  SmallVector<int64_t> shape{numRows, getWidth(like.getType())};
  Type element = getElementType(like.getType());
  return isSymmetric ? host.addSymmetricBuffer(shape, element)
                     : b.buffer(shape, element);
}

SmallVector<Value> Exchange::makeOutboxes(int64_t numRows) {
  return llvm::map_to_vector(op->getOperands(), [&](Value operand) {
    return makeBuffer(operand, numRows);
  });
}

SmallVector<Value> Exchange::getInboxes() {
  return llvm::map_to_vector(op.getReceived(),
                             [&](Value value) { return host.bufferOf(value); });
}

/// The runs cover the widest operand.
void Exchange::forEachRun(const Extent &numRows,
                          function_ref<void(const Run &)> body) {
  Type widest = *llvm::max_element(op->getOperandTypes(), [](Type x, Type y) {
    return getWidth(x) < getWidth(y);
  });
  emitRunKernel(host, "send", widest, numRows, body);
}

/// Calls `body` with the index and the buffer of each operand from `first` on
/// that reaches into the run.
void Exchange::forEachOperand(const Run &run, unsigned first,
                              function_ref<void(unsigned, Value)> body) {
  for (unsigned index = first; index < op->getNumOperands(); ++index) {
    Value operand = op->getOperand(index);
    b.when(run.column < getWidth(operand.getType()),
           [&] { body(index, host.bufferOf(operand)); });
  }
}

/// For each rank, whether it holds an expert of the token's.
Val Exchange::findDestinations(Val token, Val exists) {
  Val ranks = b.iota(padToWarp(numRanks));
  Val first = ranks / host.mesh().getTp() * op.getSlots();
  auto addChoice = [&](Val choice, ArrayRef<Val> found) -> Vals {
    Val id = b.load(host.bufferOf(op.getIds()), {token, choice}, 0, exists);
    return {found[0] | ((id >= first) & (id < first + op.getSlots()))};
  };
  Val found = b.fold(getWidth(op.getIds().getType()),
                     {b.splat(b.i1(false), ranks.length())}, addChoice)[0];
  return both(found & (ranks < numRanks), exists);
}

/// Fills a token's row with the values to keep, and then with -1.
void Exchange::storeCompacted(Val values, Val keep, Value buffer, Val token) {
  Val ones = select(keep, b.i32(1), b.i32(0));
  b.store(values, buffer, {token, b.scan(ones)}, keep);
  Val column = b.iota(values.length());
  int64_t width = cast<MemRefType>(buffer.getType()).getDimSize(1);
  b.store(b.splat(b.i32(-1), values.length()), buffer, {token, column},
          (column >= b.reduce(Kind::ADD, ones)) & (column < width));
}

/// Finding a rank's copy takes a load, which cannot move before a store. So
/// several are found at once.
void moe::emitStoreOnAllRanks(HostFunction &host, Val values, Value buffer,
                              ArrayRef<Val> indices) {
  TileBuilder &b = host.builder();
  int64_t numRanks = host.mesh().getNumRanks();
  int64_t together = 8;
  while (numRanks % together != 0)
    --together;
  b.loop(b.i32(0), b.i32(numRanks), b.i32(together), [&](Val first) {
    SmallVector<Value> copies;
    for (int64_t rank : llvm::seq(together))
      copies.push_back(host.onRank(buffer, first + rank));
    for (Value copy : copies)
      b.store(values, copy, indices);
  });
}

void moe::emitSignal(HostFunction &host) {
  TileBuilder &b = host.builder();
  b.kernel("signal", b.fixed(1), 1, [&](Val) {
    tile::SignalOp::create(b, host.symmetricHeader(), host.position(Axis::All),
                           host.mesh().getNumRanks());
  });
}

void moe::emitWait(HostFunction &host) {
  TileBuilder &b = host.builder();
  b.kernel("wait", b.fixed(1), 1, [&](Val) {
    tile::WaitOp::create(b, host.symmetricHeader(), host.mesh().getNumRanks());
  });
}

void Exchange::expect(Value pending) {
  host.expect(op->getResults(), [&b = b, pending, yields = yields()] {
    b.await(pending, yields);
  });
}

//===----------------------------------------------------------------------===//
// Out
//===----------------------------------------------------------------------===//

Plan Exchange::sendToAll() {
  SmallVector<Value> outboxes = makeOutboxes(group.max);
  forEachRun(group, [&](const Run &run) {
    Val exists = run.row < tokens.emit();
    forEachOperand(run, 0, [&](unsigned index, Value from) {
      Val values = b.load(from, {run.row, run.column}, run.length, exists);
      b.store(index == 0 ? select(exists, values, b.i32(-1)) : values,
              outboxes[index], {run.row, run.column});
    });
  });
  host.setReceivedTokens(places.emit);
  expect(b.start<tile::AllGatherOp>(outboxes, getInboxes(), group.emit()));
  Plan trip;
  trip.topK = 1;
  trip.numRows = group;
  return trip;
}

Plan Exchange::sendCounted() {
  Value destinations =
      b.buffer({tokens.max, getPlanShape(op.getTrip())->topK}, b.getI32Type());
  b.kernel("destinations", tokens, 1, [&](Val token) {
    Val found = findDestinations(token, {});
    storeCompacted(b.iota(found.length()), found, destinations, token);
  });
  SortRequest request{destinations, tokens, numRanks};
  request.needsGroupSizes = true;
  Plan trip = emitSort(host, request);

  Value incoming = b.buffer({numRanks, 1}, b.getI32Type());
  Value counts = b.start<tile::AllToAllOp>(trip.groupSizes, incoming, b.i32(1));
  SmallVector<Value> outboxes = makeOutboxes(trip.numRows.max);
  forEachRun(trip.numRows, [&](const Run &run) {
    Val token = b.load(trip.rowToken, {run.row});
    forEachOperand(run, 0, [&](unsigned index, Value from) {
      b.store(b.load(from, {token, run.column}, run.length), outboxes[index],
              {run.row, run.column});
    });
  });
  b.await(counts);
  Val total =
      b.make<tile::ReadCountsOp>(b.getI32Type(), trip.groupSizes, incoming);
  host.setReceivedTokens([total] { return total; });
  expect(b.start<tile::SendRowsOp>(outboxes, getInboxes(), total));
  return trip;
}

Plan Exchange::sendToPlaces() {
  bool isDirect = op.getPeerMemory();
  host.setReceivedTokens(places.emit);
  if (isDirect)
    for (Value value : op.getReceived())
      host.setBuffer(value,
                     makeBuffer(value, places.max, /*isSymmetric=*/true));
  SmallVector<Value> boxes = isDirect ? getInboxes() : makeOutboxes(places.max);
  Plan trip;
  trip.topK = getPlanShape(op.getTrip())->topK;
  trip.choiceRow = b.buffer({group.max, trip.topK}, b.getI32Type());
  trip.numRows = places;

  forEachRun(group, [&](const Run &run) {
    auto getPlace = [&](Val block) { return block * group.emit() + run.row; };
    auto put = [&](Val values, unsigned index, Val rank) {
      Val block = isDirect ? host.position(Axis::All) : rank;
      b.store(values, isDirect ? host.onRank(boxes[index], rank) : boxes[index],
              {getPlace(block), run.column});
    };
    Val exists = run.row < tokens.emit();
    Val found = findDestinations(run.row, exists);
    Val ranks = b.iota(found.length());
    forEachOperand(run, 1, [&](unsigned index, Value from) {
      Val values = b.load(from, {run.row, run.column}, run.length, exists);
      auto findAfter = [&](Val rank) {
        return b.reduce(Kind::MINSI,
                        select(found & (ranks > rank), ranks, b.i32(numRanks)));
      };
      b.loopWhileBelow(b.i32(numRanks), findAfter(b.i32(-1)),
                       [&](ArrayRef<Val> rank) -> Vals {
                         put(values, index, rank[0]);
                         return {findAfter(rank[0])};
                       });
    });
    // Every place gets ids, or it would keep those of an earlier forward.
    b.when(run.column < getWidth(op.getIds().getType()), [&] {
      Val ids = b.load(host.bufferOf(op.getIds()), {run.row, run.column},
                       run.length, exists);
      ids = select(exists, ids, b.i32(-1));
      if (isDirect)
        return emitStoreOnAllRanks(
            host, ids, boxes[0],
            {getPlace(host.position(Axis::All)), run.column});
      b.loop(b.i32(0), b.i32(numRanks), b.i32(1),
             [&](Val rank) { put(ids, 0, rank); });
    });
    b.when(run.column == 0, [&] {
      storeCompacted(ranks * group.emit() + run.row, found, trip.choiceRow,
                     run.row);
      if (!isDirect)
        return;
      Val bytes =
          locatePeerField(ranks, offsetof(moert::SymmetricPeer, rowsSent));
      b.increment(host.symmetricHeader(), {bytes / 4}, ranks.length(), found);
    });
  });
  if (!isDirect) {
    expect(b.start<tile::AllToAllOp>(boxes, getInboxes(), group.emit()));
    return trip;
  }
  emitSignal(host);
  host.expect(op->getResults(), [&host = host] { emitWait(host); });
  return trip;
}

void Exchange::send() {
  switch (getDispatcher()) {
  case Dispatcher::AllGather:
    return host.setPlan(op.getTrip(), sendToAll());
  case Dispatcher::AllToAll:
    return host.setPlan(op.getTrip(), sendCounted());
  case Dispatcher::LowLatency:
    return host.setPlan(op.getTrip(), sendToPlaces());
  }
}

//===----------------------------------------------------------------------===//
// Back
//===----------------------------------------------------------------------===//

void Exchange::replyFromPlaces(ReplyOp reply) {
  auto sum = reply.getPartial().getDefiningOp<FusedCombineOp>();
  bool isDirect = op.getPeerMemory();
  Value inbox = makeBuffer(reply, places.max, isDirect);
  host.setBuffer(reply, inbox);
  emitRunKernel(host, "reply", sum, [&](const Run &run) {
    Val owner = run.row / group.emit();
    // The owner reads just the places of the ranks that it found, by this rule.
    Value ids = host.bufferOf(op.getReceived()[0]);
    int64_t topK = getWidth(op.getIds().getType());
    Val slots = b.load(ids, {run.row, b.i32(0)}, padToWarp(topK)) -
                host.position(Axis::Ep) * op.getSlots();
    Val isOwn = (b.iota(slots.length()) < topK) & (slots >= 0) &
                (slots < op.getSlots());
    b.when(b.reduce(Kind::MAXSI, select(isOwn, b.i32(1), b.i32(0))) > 0, [&] {
      Val values = emitCombination(host, sum, run);
      if (!isDirect)
        return b.store(values, host.bufferOf(sum), {run.row, run.column});
      Val row = run.row + (host.position(Axis::All) - owner) * group.emit();
      b.store(values, host.onRank(inbox, owner), {row, run.column});
    });
  });
  if (!isDirect)
    return b.await(
        b.start<tile::AllToAllOp>(host.bufferOf(sum), inbox, group.emit()));
  emitSignal(host);
  emitWait(host);
}

void Exchange::reply(ReplyOp reply) {
  if (getDispatcher() == Dispatcher::LowLatency)
    return replyFromPlaces(reply);
  auto sum = reply.getPartial().getDefiningOp<FusedCombineOp>();
  Value outbox = host.bufferOf(sum);
  emitRunKernel(host, "reply", sum, [&](const Run &run) {
    b.store(emitCombination(host, sum, run), outbox, {run.row, run.column});
  });
  Value inbox = host.bufferOf(reply);
  b.await(getDispatcher() == Dispatcher::AllGather
              ? b.start<tile::ReduceScatterOp>(outbox, inbox, group.emit())
              : b.start<tile::ReturnRowsOp>(outbox, inbox,
                                            host.numTokensOf(sum).emit()),
          yields());
}

void moe::emitKernels(HostFunction &host, SendOp op) {
  Exchange(host, op).send();
}

void moe::emitKernels(HostFunction &host, ReplyOp op) {
  Exchange(host, op.getTrip().getDefiningOp<SendOp>()).reply(op);
}
