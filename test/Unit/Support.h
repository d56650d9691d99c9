//===- Support.h - What the unit tests share --------------------*- C++ -*-===//

#ifndef MOE_TEST_UNIT_SUPPORT_H
#define MOE_TEST_UNIT_SUPPORT_H

#include "MoeRuntime/Result.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <gtest/gtest.h>
#include <vector>

namespace moert::test {

template <typename Outcome>
testing::AssertionResult succeeds(const Outcome &outcome) {
  if (outcome.ok())
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << outcome.error().message;
}

template <typename Outcome>
testing::AssertionResult failsWith(const Outcome &outcome,
                                   std::string_view part) {
  if (outcome.ok())
    return testing::AssertionFailure() << "it succeeded";
  if (outcome.error().message.find(part) == std::string::npos)
    return testing::AssertionFailure() << outcome.error().message;
  return testing::AssertionSuccess();
}

template <typename T>
std::string bytesOf(const std::vector<T> &values) {
  const auto *first = reinterpret_cast<const char *>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

inline std::string makeSafetensors(const std::string &header,
                                   const std::string &data) {
  return bytesOf<uint64_t>({header.size()}) + header + data;
}

/// Gives each test an empty folder, with a space in its name.
class FolderTest : public testing::Test {
protected:
  void SetUp() override {
    std::string pattern = testing::TempDir() + "moe test-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder = pattern;
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string pathOf(const std::string &name) const { return folder / name; }

  std::string write(const std::string &name, const std::string &bytes) const {
    std::filesystem::create_directories((folder / name).parent_path());
    std::ofstream(pathOf(name), std::ios::binary) << bytes;
    return pathOf(name);
  }

  std::string read(const std::string &name) const {
    std::ostringstream bytes;
    bytes << std::ifstream(pathOf(name), std::ios::binary).rdbuf();
    return bytes.str();
  }

  std::filesystem::path folder;
};

} // namespace moert::test

#endif // MOE_TEST_UNIT_SUPPORT_H
