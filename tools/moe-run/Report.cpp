//===- Report.cpp - What a run prints -------------------------------------===//

#include "Report.h"

#include "PlanReport.h"
#include "PlanSummary.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <cmath>

using namespace moerun;
using checking::CheckResult;
using checking::Errors;
using llvm::formatv;
namespace json = llvm::json;

/// JSON has no NaN and no infinity.
static json::Value number(double value) {
  return std::isfinite(value) ? json::Value(value) : nullptr;
}

static json::Value textOrNull(const std::string &text) {
  return text.empty() ? json::Value(nullptr) : text;
}

static bool hasKernelTimes(const Run &run) {
  return run.bench && !run.bench->kernels.empty();
}

static json::Object describeCheck(const CheckResult &check) {
  json::Object object{{"passed", check.passed()},
                      {"limit", check.limit},
                      {"token_limit", check.tokenLimit},
                      {"tokens", check.numTokens},
                      {"near_ties", check.numNearTies}};
  auto add = [&](const std::string &prefix, const Errors &errors) {
    object[prefix + "error"] = number(errors.total);
    object[prefix + "median_token_error"] = number(errors.median);
    object[prefix + "worst_token_error"] = number(errors.worst);
    object[prefix + "worst_token"] = errors.worstToken;
  };
  add("", check.errors);
  if (check.quantisationErrors)
    add("quantization_", *check.quantisationErrors);
  return object;
}

static json::Object describeRun(const Run &run) {
  json::Array kernels;
  for (auto [index, launch] : llvm::enumerate(run.kernels)) {
    json::Object kernel{{"name", launch.label},
                        {"unit", textOrNull(launch.unit)},
                        {"schedule", textOrNull(launch.schedule)}};
    if (hasKernelTimes(run))
      kernel["us"] = run.bench->kernels[index];
    kernels.push_back(std::move(kernel));
  }
  json::Object object{{"tokens", run.numTokens},
                      {"forced", textOrNull(run.forcedSchedule)},
                      {"output_rms", number(run.outputRms.value_or(NAN))},
                      {"kernels", std::move(kernels)}};
  if (run.check)
    object["check"] = describeCheck(*run.check);
  if (const auto &bench = run.bench)
    object["bench"] = json::Object{{"median_us", bench->median},
                                   {"floor_us", number(bench->floor)},
                                   {"tflops", bench->teraflops},
                                   {"gbps", bench->gigabytesPerSecond}};
  if (const auto &times = run.rankTimes)
    object["rank_times"] = json::Object{{"means_us", times->means},
                                        {"slowest_us", times->slowest}};
  if (!run.placement.empty())
    object["placement"] = json::fixUTF8(run.placement);
  if (!run.dispatcher.empty())
    object["dispatcher"] = run.dispatcher;
  if (run.forecast)
    object["forecast"] = toJson(*run.forecast);
  if (run.bytesAndRows)
    object["traffic"] = json::Object{{"bytes", run.bytesAndRows->first},
                                     {"rows", run.bytesAndRows->second}};
  return object;
}

/// The first, with the most memory and the total time of all.
static Report summarise(llvm::ArrayRef<Report> reports) {
  Report all = reports[0];
  for (const Report &report : reports.drop_front()) {
    all.weightBytes = std::max(all.weightBytes, report.weightBytes);
    all.usedWeightBytes = std::max(all.usedWeightBytes, report.usedWeightBytes);
    all.workspaceBytes = std::max(all.workspaceBytes, report.workspaceBytes);
    all.symmetricBytes = std::max(all.symmetricBytes, report.symmetricBytes);
    all.compileSeconds += report.compileSeconds;
    all.isCached &= report.isCached;
  }
  return all;
}

static int64_t countShapes(llvm::ArrayRef<Report> reports) {
  return llvm::count_if(reports, [](auto &own) { return !own.isRepeated; });
}

void moerun::printJson(llvm::raw_ostream &os, llvm::ArrayRef<Report> reports) {
  json::Array runs;
  for (const Report &own : reports)
    for (const Run &run : own.runs) {
      json::Object object = describeRun(run);
      object["layer"] = own.layer;
      runs.push_back(std::move(object));
    }
  const Report report = summarise(reports);
  json::Object root{{"version", 1},
                    {"device", report.device},
                    {"target", report.target},
                    {"emulated", report.emulated},
                    {"dtype", moert::nameOf(report.dtype)},
                    {"weight_bytes", report.weightBytes},
                    {"workspace_bytes", report.workspaceBytes},
                    {"compile_seconds", report.compileSeconds},
                    {"cached", report.isCached},
                    {"runs", std::move(runs)}};
  if (reports.size() > 1)
    root["shapes"] = countShapes(reports);
  if (report.usedWeightBytes)
    root["used_weight_bytes"] = *report.usedWeightBytes;
  if (report.loads)
    root["loads"] = toJson(*report.loads);
  if (const auto *plan = report.plan) {
    if (plan->chosen)
      root["sharding"] = toJson(plan->candidates[*plan->chosen].sharding);
    if (report.advice) {
      root["plans"] = toJson(*plan);
      root["advice"] = toJson(*plan, *report.advice);
    }
    root["window_bytes"] = report.symmetricBytes;
    root["shares_device"] = report.sharesDevice;
  }
  os << formatv("{0:2}\n", json::Value(std::move(root)));
}

void moerun::printPlans(llvm::raw_ostream &os, const Report &report) {
  printSummary(os, *report.plan, *report.advice);
  if (report.showsDetails)
    printDetails(os, *report.plan);
}

void moerun::printHeading(llvm::raw_ostream &os, const Report &report) {
  constexpr double kMebibyte = 1 << 20;
  if (const auto *plan = report.plan) {
    if (report.advice) {
      printPlans(os, report);
      os << '\n';
    }
    os << describe(plan->candidates[*plan->chosen].sharding)
       << "; on each rank:\n";
  }
  size_t used = report.usedWeightBytes.value_or(report.weightBytes);
  os << formatv(
      "{0}, target {1}{2}, {3}: {4:f1} MiB of {5}weights, {6:f1} MiB of "
      "workspace\n",
      report.device, report.target, report.emulated ? " (emulated)" : "",
      moert::nameOf(report.dtype), static_cast<double>(used) / kMebibyte,
      used < report.weightBytes ? "compressed " : "",
      static_cast<double>(report.workspaceBytes) / kMebibyte);
}

static void printCheck(llvm::raw_ostream &os, const CheckResult &check) {
  auto describeTokens = [](const Errors &errors) {
    return formatv("median token {0:e2}, worst {1:e2}", errors.median,
                   errors.worst)
        .str();
  };
  os << formatv("  check {0}: relative error {1:e2} over {2} token{3}, limit "
                "{4:e1}; {5}",
                check.passed() ? "passed" : "FAILED", check.errors.total,
                check.numTokens, check.numTokens == 1 ? "" : "s", check.limit,
                describeTokens(check.errors));
  if (check.numNearTies > 0)
    os << formatv("; {0} more near a routing tie", check.numNearTies);
  os << '\n';
  if (const auto &cost = check.quantisationErrors)
    os << formatv("  quantising costs a relative error of {0:e2}; {1}\n",
                  cost->total, describeTokens(*cost));
}

void moerun::printRun(llvm::raw_ostream &os, const Run &run, bool explain) {
  os << run.numTokens << (run.numTokens == 1 ? " token: " : " tokens: ");
  if (run.outputRms)
    os << formatv("output RMS {0:f4}", *run.outputRms);
  else
    os << (run.bench ? "rank 0 alone" : "not run");
  if (!run.placement.empty())
    os << ", placed by " << run.placement;
  if (!run.forcedSchedule.empty())
    os << ", forcing " << run.forcedSchedule;
  os << '\n';
  if (run.bytesAndRows)
    os << formatv("  {0}: a rank sends {1:f0} bytes on average\n",
                  run.dispatcher, run.bytesAndRows->first);
  if (run.check)
    printCheck(os, *run.check);
  if (const auto &bench = run.bench)
    os << formatv(
        "  time {0:f1} us, floor {1:f1} us, {2:f3} TFLOPS, {3:f1} GB/s\n",
        bench->median, bench->floor, bench->teraflops,
        bench->gigabytesPerSecond);
  if (const auto &times = run.rankTimes)
    os << formatv(
        "  each rank alone: {0:$[ ]@[f1]} us; a batch's slowest {1:f1} us\n",
        llvm::iterator_range(times->means), times->slowest);
  if (!explain && !hasKernelTimes(run))
    return;
  for (auto [index, launch] : llvm::enumerate(run.kernels)) {
    os << "    ";
    if (hasKernelTimes(run))
      os << formatv("{0,9:f1} us  ", run.bench->kernels[index]);
    os << launch.label;
    if (!launch.unit.empty())
      os << formatv(" ({0}: {1})", launch.unit, launch.schedule);
    os << '\n';
  }
}

void moerun::printTable(llvm::raw_ostream &os, llvm::ArrayRef<Report> reports) {
  printHeading(os, summarise(reports));
  const Run &first = reports[0].runs[0];
  os << "layer   tokens  output RMS"
     << (first.check ? "     error   check" : "")
     << (first.bench ? "     time us    floor us" : "")
     << (first.rankTimes ? "  slowest us" : "") << '\n';
  for (const Report &report : reports)
    for (const Run &run : report.runs) {
      os << formatv("{0,5} {1,8} {2,11}", *report.layer, run.numTokens,
                    run.outputRms ? formatv("{0:f4}", *run.outputRms).str()
                                  : "-");
      if (run.check)
        os << formatv(" {0,9:e2} {1,7}", run.check->errors.total,
                      run.check->passed() ? "passed" : "FAILED");
      if (run.bench)
        os << formatv(" {0,11:f1} {1,11:f1}", run.bench->median,
                      run.bench->floor);
      if (run.rankTimes)
        os << formatv(" {0,11:f1}", run.rankTimes->slowest);
      for (const std::string &given : {run.forcedSchedule, run.placement})
        os << (given.empty() ? "" : "  ") << given;
      os << '\n';
    }
  os << reports.size() << (reports.size() == 1 ? " layer" : " layers");
  if (int64_t count = countShapes(reports))
    os << ", of " << count << (count == 1 ? " shape" : " shapes");
  os << '\n';
}
