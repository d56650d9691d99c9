//===- ScheduleFields.h - A schedule's fields, by name ----------*- C++ -*-===//
//
// A back end's `Schedule` derives from `GemmTiling`, and has:
//
//   static ArrayRef<ScheduleField<Schedule>> getFields();
//   StringRef getUnit() const;
//   bool setUnit(StringRef name);        // false for a name that it lacks
//   bool canQuantiseOutput() const;
//   std::string findViolation() const;   // among fields that are in range
//   std::string findViolation(types, layout) const;
//
// Its syntax, its equality and the forcing of its fields follow from those.
//
//===----------------------------------------------------------------------===//

#ifndef CODEGEN_GEMM_SCHEDULEFIELDS_H
#define CODEGEN_GEMM_SCHEDULEFIELDS_H

#include "MoeDialect/Moe/GemmSchedule.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::moe {

template <typename Schedule>
struct ScheduleField {
  StringRef name;
  int64_t Schedule::*member;
  int64_t least;
  int64_t most;
};

/// The fields that all back ends offer, and then their `own`.
template <typename Schedule>
SmallVector<ScheduleField<Schedule>>
withTileFields(ArrayRef<ScheduleField<Schedule>> own) {
  SmallVector<ScheduleField<Schedule>> fields{
      {"tile_rows", &Schedule::tileRows, 1, 1024},
      {"row_step", &Schedule::rowStep, 1, 1024},
      {"tile_columns", &Schedule::tileColumns, 1, 1024},
      {"k_splits", &Schedule::numKSplits, 1, 1024}};
  llvm::append_range(fields, own);
  return fields;
}

/// Null if the back end has no such field.
template <typename Schedule>
int64_t *findField(Schedule &schedule, StringRef name) {
  for (const auto &field : Schedule::getFields())
    if (field.name == name)
      return &(schedule.*field.member);
  return nullptr;
}

/// The rule that a schedule breaks by itself; empty if there is none.
template <typename Schedule>
std::string findOwnViolation(const Schedule &schedule) {
  for (const auto &field : Schedule::getFields())
    if (int64_t value = schedule.*field.member;
        value < field.least || value > field.most)
      return llvm::formatv("expected {0} ({1}) to be between {2} and {3}",
                           field.name, value, field.least, field.most);
  return schedule.findViolation();
}

template <typename Schedule, typename = decltype(Schedule::getFields())>
bool operator==(const Schedule &a, const Schedule &b) {
  return a.getUnit() == b.getUnit() &&
         llvm::all_of(Schedule::getFields(), [&](const auto &field) {
           return a.*field.member == b.*field.member;
         });
}

template <typename Schedule, typename = decltype(Schedule::getFields())>
// NOLINTNEXTLINE(readability-identifier-naming): LLVM looks this name up.
llvm::hash_code hash_value(const Schedule &schedule) {
  llvm::hash_code hash = llvm::hash_value(schedule.getUnit());
  for (const auto &field : Schedule::getFields())
    hash = llvm::hash_combine(hash, schedule.*field.member);
  return hash;
}

/// Values of fields, by their names.
using FieldValues = llvm::StringMap<int64_t>;

/// The combinations of some values of each field that is not forced.
template <typename Schedule>
class ScheduleSpace {
public:
  using Member = int64_t Schedule::*;
  using Choices = SmallVector<int64_t>;

  ScheduleSpace(Schedule start, const FieldValues &forced) : forced(forced) {
    for (const auto &[name, value] : forced)
      if (int64_t *field = findField(start, name))
        *field = value;
    schedules.push_back(start);
  }

  bool isForced(Member member) const {
    return llvm::any_of(Schedule::getFields(), [&](const auto &field) {
      return field.member == member && forced.contains(field.name);
    });
  }

  /// The choices may depend on the fields that were varied before.
  void varyBy(Member member,
              function_ref<Choices(const Schedule &)> listChoices) {
    if (isForced(member))
      return;
    std::vector<Schedule> varied;
    for (const Schedule &schedule : schedules)
      for (int64_t value : listChoices(schedule))
        varied.emplace_back(schedule).*member = value;
    schedules = std::move(varied);
  }
  void vary(Member member, const Choices &choices) {
    varyBy(member, [&](const Schedule &) { return choices; });
  }

  std::vector<Schedule> schedules;

private:
  const FieldValues &forced;
};

} // namespace mlir::moe

#endif // CODEGEN_GEMM_SCHEDULEFIELDS_H
