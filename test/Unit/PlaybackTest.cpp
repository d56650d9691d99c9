//===- PlaybackTest.cpp - A rank that repeats forwards alone --------------===//

#include "MoeRuntime/Playback.h"
#include "MoeRendezvous/Rendezvous.h"

#include "Support.h"

using namespace moert;
using Numbers = std::vector<int32_t>;

/// Rank r gives `base + r` to a gather, and sends r + 1 rows of it to each
/// rank. The two run at once, as two halves. Returns all that the rank has
/// received.
static Result<Numbers> forward(Communicator &link, int32_t base) {
  Numbers own(4, base + link.getRank());
  Numbers outgoing(2, link.getRank() + 1);
  Numbers received(7, -1);
  Numbers incoming{1, 2};
  auto type = static_cast<int64_t>(DType::I32);
  Transfer gather{own.data(), received.data(), 1, type};
  Transfer send{own.data(), &received[2], 1, type};
  MOE_TRY(link.beginChunk(1));
  MOE_TRY(link.start(
      {CollectiveKind::AllGather, &gather, 1, 1, nullptr, nullptr, 0}));
  MOE_TRY(link.start({CollectiveKind::AllToAll, &send, 1, 0, outgoing.data(),
                      incoming.data(), 1}));
  MOE_TRY(link.await(0));
  MOE_TRY(link.readCounts(received.data(), &received[5]));
  MOE_TRY(link.await(1));
  return received;
}

static Numbers expect(int32_t base) {
  return {base, base + 1, base, base + 1, base + 1, base, base + 1};
}

TEST(Playback, RepeatsWhatArrivedWithoutTheOtherRanks) {
  auto body = [](Group &group) -> Status {
    std::unique_ptr<Device> cpu = openCpu();
    MOE_ASSIGN(auto real, cpu->connect(group, true));
    Playback playback(*cpu, *real);
    for (int32_t base : {10, 20}) {
      playback.keepNext();
      MOE_ASSIGN(Numbers received, forward(playback, base));
      EXPECT_EQ(received, expect(base));
    }
    if (group.getRank() == 1)
      for (int32_t index : {1, 0, 1}) {
        playback.repeat(index);
        MOE_ASSIGN(Numbers received, forward(playback, 0));
        EXPECT_EQ(received, expect(10 + 10 * index));
      }
    return group.meet("ending");
  };
  EXPECT_TRUE(test::succeeds(runRanksAsThreads(2, 10, body)));
}
