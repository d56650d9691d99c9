//===- GroupTest.cpp - Meetings and failures of ranks ---------------------===//

#include "MoeRendezvous/Rendezvous.h"
#include "MoeRuntime/Communicator.h"

#include <atomic>
#include <gtest/gtest.h>
#include <unistd.h>

using namespace moert;

static std::string getFailure(int size,
                              const std::function<Status(Group &)> &body,
                              double timeout = 10) {
  return runRanksAsThreads(size, timeout, body).error().message;
}

static Status runCollective(Group &group, CollectiveKind kind, int64_t rows,
                            const float *from, float *to) {
  std::unique_ptr<Device> cpu = openCpu();
  MOE_ASSIGN(auto communicator, cpu->connect(group, true));
  Transfer transfer{from, to, 1, static_cast<int64_t>(DType::F32)};
  MOE_TRY(communicator->start({kind, &transfer, 1, rows, nullptr, nullptr}));
  return communicator->await(0);
}

TEST(Group, EachRankGetsItsOwnParts) {
  // Longer than a socket's buffer.
  auto makePart = [](int from, int to) {
    return std::string(300000 * from + to,
                       static_cast<char>('a' + 3 * from + to));
  };
  auto body = [&](Group &group) -> Status {
    int rank = group.getRank();
    MOE_ASSIGN(auto parts,
               group.exchange("test", {makePart(rank, 0), makePart(rank, 1),
                                       makePart(rank, 2)}));
    for (int from = 0; from < 3; ++from)
      EXPECT_TRUE(parts[from] == makePart(from, rank));
    return {};
  };
  EXPECT_TRUE(runRanksAsThreads(3, 10, body).ok());
}

TEST(Group, PartsAddUp) {
  auto body = [](Group &group) {
    auto part = static_cast<float>(1 << group.getRank());
    float sum = 0;
    Status status =
        runCollective(group, CollectiveKind::AllReduce, 1, &part, &sum);
    EXPECT_EQ(sum, 15);
    return status;
  };
  EXPECT_TRUE(runRanksAsThreads(4, 10, body).ok());
}

TEST(Group, ReportsMismatchedCollectives) {
  auto mismatch = [](CollectiveKind kind, int64_t rows) {
    return getFailure(2, [=](Group &group) {
      float from[4] = {};
      float to[4];
      return group.getRank() == 0
                 ? runCollective(group, CollectiveKind::AllReduce, 1, from, to)
                 : runCollective(group, kind, rows, from, to);
    });
  };
  std::string start = "the ranks are out of step: rank 0 is in all_reduce of 1 "
                      "rows of 1 f32, and rank 1 in ";
  EXPECT_EQ(mismatch(CollectiveKind::AllGather, 1),
            start + "all_gather of 1 rows of 1 f32");
  EXPECT_EQ(mismatch(CollectiveKind::AllReduce, 2),
            start + "all_reduce of 2 rows of 1 f32");
}

TEST(Group, ReportsARankThatEndsEarly) {
  auto body = [](Group &group) {
    return group.getRank() == 1 ? Status() : group.meet("the last step");
  };
  EXPECT_EQ(getFailure(2, body), "the ranks are out of step: rank 0 is in the "
                                 "last step, and rank 1 has finished");
}

TEST(Group, AllRanksHearTheFirstCause) {
  auto body = [](Group &group) -> Status {
    if (group.getRank() == 2)
      return fail("no memory");
    Status status = group.meet("loading");
    EXPECT_EQ(status.error().message, "rank 2: no memory");
    return status;
  };
  EXPECT_EQ(getFailure(3, body), "rank 2: no memory");
}

static Status idleUntilStopped(Group &group) {
  while (group.check().ok())
    usleep(1000);
  return {};
}

TEST(Group, BlamesTheRankThatIsBehindInAForward) {
  auto body = [](Group &group) {
    group.setStepping(true);
    if (group.getRank() != 1)
      group.advance();
    return idleUntilStopped(group);
  };
  EXPECT_EQ(getFailure(3, body, 0.8),
            "rank 1 stalled: no progress for 1 s in a forward");
}

TEST(Group, SetUpMayOutlastTheTimeout) {
  auto body = [](Group &group) {
    if (group.getRank() == 1)
      usleep(1500000);
    return group.meet("compiling");
  };
  EXPECT_TRUE(runRanksAsThreads(2, 0.8, body).ok());
}

TEST(Group, AllHearOfOneFailure) {
  std::atomic<int> numTold = 0;
  auto body = [&](Group &group) {
    Status status =
        group.agree("test", group.getRank() == 2 ? fail("no room") : Status());
    numTold += status.error().message == "rank 2: no room";
    return status;
  };
  EXPECT_EQ(getFailure(3, body), "rank 2: no room");
  EXPECT_EQ(numTold, 3);
}

TEST(Group, LateHandlerHearsOfTheStop) {
  std::string heard;
  getFailure(1, [&](Group &group) {
    group.abort(fail("early"));
    group.onStop([&](const Error &cause) { heard = cause.message; });
    return Status();
  });
  EXPECT_EQ(heard, "rank 0: early");
}
