//===- ExpertNames.h - Names with an expert's number ------------*- C++ -*-===//
//
// `{e}` in a tensor's name stands for the number of an expert, and `{e+N}` for
// N more than that.
//
//===----------------------------------------------------------------------===//

#ifndef MOETARGET_EXPERTNAMES_H
#define MOETARGET_EXPERTNAMES_H

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>

namespace moert {

struct ExpertMark {
  size_t start;
  size_t length;
  uint32_t addend;
};

inline std::optional<ExpertMark> findExpertMark(std::string_view name,
                                                size_t from = 0) {
  for (size_t at = from; (at = name.find("{e", at)) != name.npos; ++at) {
    size_t end = at + 2;
    uint32_t addend = 0;
    if (name.substr(end, 1) == "+") {
      auto [after, error] = std::from_chars(name.data() + end + 1,
                                            name.data() + name.size(), addend);
      if (error == std::errc())
        end = after - name.data();
    }
    if (name.substr(end, 1) == "}")
      return ExpertMark{at, end + 1 - at, addend};
  }
  return std::nullopt;
}

inline bool hasExpertMark(std::string_view name) {
  return findExpertMark(name).has_value();
}

inline std::string nameExpert(std::string name, int64_t expert) {
  while (std::optional<ExpertMark> mark = findExpertMark(name))
    name.replace(mark->start, mark->length,
                 std::to_string(expert + mark->addend));
  return name;
}

/// The name for the experts from `first` on.
inline std::string skipExperts(std::string name, int64_t first) {
  std::optional<ExpertMark> mark = findExpertMark(name);
  for (; mark && first > 0; mark = findExpertMark(name, mark->start + 1))
    name.replace(mark->start, mark->length,
                 "{e+" + std::to_string(first + mark->addend) + "}");
  return name;
}

} // namespace moert

#endif // MOETARGET_EXPERTNAMES_H
