//===- CheckpointTest.cpp - Reading checkpoints ---------------------------===//

#include "MoeRuntime/Checkpoint.h"
#include "Support.h"

#include <numeric>

using namespace moert;
using namespace moert::test;
namespace fs = std::filesystem;

static std::string entry(const std::string &name, const std::string &type,
                         const std::string &shape, const std::string &range) {
  return '"' + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + range + "]}";
}

/// A file that holds the f32 vector `name`, with the values 1 and 2.
static std::string makeShard(const std::string &name) {
  return makeSafetensors("{" + entry(name, "F32", "2", "0,8") + "}",
                         bytesOf<float>({1, 2}));
}

namespace {

class CheckpointTest : public FolderTest {
protected:
  auto openEntries(const std::string &entries, const std::string &data) {
    write("model.safetensors", makeSafetensors("{" + entries + "}", data));
    return Checkpoint::open(folder);
  }
  auto openIndex(const std::string &map) {
    write("model.safetensors.index.json", R"({"weight_map": {)" + map + "}}");
    return Checkpoint::open(folder);
  }
};

} // namespace

TEST_F(CheckpointTest, ReadsUnalignedRangesWithConversion) {
  std::vector<float> values(40000);
  std::iota(values.begin(), values.end(), 0);
  auto opened = openEntries(entry("w", "F32", "2,20000", "1,160001") + "," +
                                entry("scalar", "U8", "", "0,1") + "," +
                                entry("empty", "F16", "0,3", "1,1"),
                            "x" + bytesOf(values));
  ASSERT_TRUE(succeeds(opened));
  const Checkpoint &checkpoint = **opened;
  std::vector<double> got(39997);
  ASSERT_TRUE(succeeds(
      checkpoint.read("w", {2, 20000}, 3, 39997, DType::F64, got.data())));
  EXPECT_EQ(got, std::vector<double>(values.begin() + 3, values.end()));

  EXPECT_EQ(checkpoint.describe("empty")->type, DType::F16);
  EXPECT_TRUE(failsWith(checkpoint.check("scalar", {}), "found U8"));
  EXPECT_TRUE(failsWith(checkpoint.check("v", {}), "no tensor 'v'"));
  EXPECT_TRUE(failsWith(checkpoint.check("w", {20000, 2}), "found [2, 20000]"));
  EXPECT_TRUE(failsWith(checkpoint.check("w", {20000}), "found [2, 20000]"));
  // The parts of a vector may be rows, as ERNIE 4.5 VL's correction biases are.
  EXPECT_TRUE(succeeds(checkpoint.check("w", {40000})));
  EXPECT_TRUE(
      failsWith(checkpoint.read("w", {2, 20000}, 39999, 2, DType::F32, nullptr),
                "cannot read 2 elements"));
}

TEST_F(CheckpointTest, ReadsBeyondFourGigabytes) {
  std::string path =
      write("sparse.safetensors",
            makeSafetensors(
                "{" + entry("hole", "U8", "5000000000", "0,5000000000") + "," +
                    entry("w", "F32", "", "5000000000,5000000004") + "}",
                ""));
  fs::resize_file(path, fs::file_size(path) + 5000000000);
  std::ofstream(path, std::ios::app) << bytesOf<float>({7});
  auto opened = Checkpoint::open(path);
  ASSERT_TRUE(succeeds(opened));
  float value = 0;
  ASSERT_TRUE(succeeds((*opened)->read("w", {}, 0, 1, DType::F32, &value)));
  EXPECT_EQ(value, 7);
}

TEST_F(CheckpointTest, RefusesBadHeaders) {
  std::string first = entry("a", "F32", "1", "0,4") + ",";
  const std::pair<std::string, const char *> cases[] = {
      {entry("a", "F32", "3", "0,12"), "truncated"},
      {entry("a", "F32", "1", "0,4"), "4 bytes follow"},
      {entry("a", "F32", "1", "4,8"), "a gap"},
      {first + entry("b", "F32", "2", "0,8"), "an overlap"},
      {first + entry("a", "F32", "1", "4,8"), "appears twice"},
      {entry("a", "F32", "3", "0,8"), "needs 12"},
      {entry("a", "F33", "2", "0,8"), "unknown dtype"},
      {entry("a", "F32", "-2", "0,8"), "invalid shape"},
      {entry("a", "F32", "2", "8,0"), "invalid data_offsets"},
      {entry("a", "F32", "4294967296,4294967296", "0,8"), "overflows"},
      {entry("a", "F4", "17", "0,8"), "whole number of bytes"},
      {R"("a": 1)", "has no 'dtype'"},
      {R"("__metadata__": {"a": 1})", "__metadata__"}};
  for (const auto &[entries, message] : cases)
    EXPECT_TRUE(failsWith(openEntries(entries, "12345678"), message));
}

TEST_F(CheckpointTest, RefusesOtherFiles) {
  const std::pair<std::string, const char *> cases[] = {
      {"", "truncated"},
      {makeShard("a").substr(0, 20), "truncated"},
      {std::string(64, '\xff'), "not a safetensors file"},
      {makeSafetensors("[]", ""), "not a safetensors file"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}};
  for (const auto &[bytes, message] : cases)
    EXPECT_TRUE(
        failsWith(Checkpoint::open(write("a.safetensors", bytes)), message));
}

TEST_F(CheckpointTest, ExplainsMissingWeights) {
  EXPECT_TRUE(failsWith(Checkpoint::open(pathOf("absent")), "absent"));
  EXPECT_TRUE(failsWith(Checkpoint::open(folder), "neither model.safetensors"));
  write("pytorch_model.bin", "");
  EXPECT_TRUE(failsWith(Checkpoint::open(folder), "save_pretrained"));
  EXPECT_TRUE(failsWith(Checkpoint::open(write("a.gguf", "")), "GGUF"));
}

TEST_F(CheckpointTest, OpensOnlyTheShardsItNeeds) {
  write("one", makeShard("l.1.w"));
  auto opened = openIndex(R"("l.1.w": "one", "l.1.v": "one", "l.10.w": "two")");
  ASSERT_TRUE(succeeds(opened));
  const Checkpoint &checkpoint = **opened;
  EXPECT_TRUE(checkpoint.contains("l.10.w"));
  EXPECT_EQ(checkpoint.getNames("l.1."),
            std::vector<std::string>({"l.1.v", "l.1.w"}));
  EXPECT_TRUE(succeeds(checkpoint.check("l.1.w", {2})));
  EXPECT_TRUE(failsWith(checkpoint.check("l.1.v", {2}), "one' has no tensor"));
  EXPECT_TRUE(failsWith(checkpoint.check("l.10.w", {2}), "two' is missing"));
}

TEST_F(CheckpointTest, RefusesATensorInTwoShards) {
  write("one", makeShard("a"));
  write("two", makeSafetensors("{" + entry("a", "F32", "", "0,4") + "," +
                                   entry("b", "F32", "", "4,8") + "}",
                               "12345678"));
  auto opened = openIndex(R"("a": "one", "b": "two")");
  ASSERT_TRUE(succeeds((*opened)->check("b", {})));
  EXPECT_TRUE(failsWith((*opened)->check("a", {2}), "is in both"));
}

TEST_F(CheckpointTest, RefusesShardsOutsideTheFolder) {
  for (const std::string &shard : {std::string("x/../../one"), pathOf("one")})
    EXPECT_TRUE(
        failsWith(openIndex(R"("a": ")" + shard + '"'), "within the folder"));
}

TEST_F(CheckpointTest, FollowsTheLinksOfAHubCache) {
  write("blobs/1234", makeShard("a"));
  write("snapshots/main/model.safetensors.index.json",
        R"({"weight_map": {"a": "one"}})");
  fs::create_symlink("../../blobs/1234", pathOf("snapshots/main/one"));
  auto opened = Checkpoint::open(pathOf("snapshots/main"));
  ASSERT_TRUE(succeeds(opened));
  EXPECT_TRUE(succeeds((*opened)->check("a", {2})));
}
