//===- Schedules.cpp - The gemm dialect -----------------------------------===//

#include "Codegen/Gemm/Schedules.h"
#include "Codegen/Cpu/Schedule.h"
#include "Codegen/Simt/Schedule.h"
#include "Codegen/Sm80/Schedule.h"
#include "Codegen/Sm90/Schedule.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::moe;

template <typename Attr>
static Attribute parseSchedule(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  auto refuse = [&](const Twine &message) {
    parser.emitError(location, message);
    return Attribute();
  };
  decltype(std::declval<Attr>().getValue()) schedule;
  StringRef name;
  if (parser.parseLess() || parser.parseKeyword(&name))
    return {};
  if (!schedule.setUnit(name))
    return refuse("the " + Attr::getMnemonic() + " back end has no unit " +
                  name);
  SmallPtrSet<int64_t *, 16> given;
  while (succeeded(parser.parseOptionalComma())) {
    if (parser.parseKeyword(&name))
      return {};
    int64_t *field = findField(schedule, name);
    if (!field)
      return refuse("the " + Attr::getMnemonic() + " back end has no field " +
                    name);
    if (!given.insert(field).second)
      return refuse("expected " + name + " only once");
    if (parser.parseEqual() || parser.parseInteger(*field))
      return {};
  }
  if (parser.parseGreater())
    return {};
  std::string violation = findOwnViolation(schedule);
  return violation.empty() ? Attr::get(parser.getContext(), schedule)
                           : refuse(violation);
}

template <typename Schedule>
static void printSchedule(AsmPrinter &printer, const Schedule &schedule) {
  printer << '<' << schedule.getUnit();
  for (const auto &field : Schedule::getFields())
    if (schedule.*field.member != Schedule().*field.member)
      printer << ", " << field.name << " = " << schedule.*field.member;
  printer << '>';
}

template <typename Schedule>
static std::string describeSchedule(const Schedule &schedule) {
  SmallVector<std::string> entries;
  for (const auto &field : Schedule::getFields())
    entries.push_back(
        llvm::formatv("{0}={1}", field.name, schedule.*field.member));
  return llvm::join(entries, " ");
}

#include "MoeDialect/Gemm/GemmDialect.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "MoeDialect/Gemm/Schedules.cpp.inc"

void GemmDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "MoeDialect/Gemm/Schedules.cpp.inc"
      >();
}
