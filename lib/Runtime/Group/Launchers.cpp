//===- Launchers.cpp - A launcher's environment variables -----------------===//

#include "MoeRuntime/Group.h"

#include <algorithm>
#include <charconv>
#include <unistd.h>

using namespace moert;

namespace {
struct Launcher {
  const char *rank;
  const char *size;
  /// Equals the size if all ranks are on this host.
  const char *localSize;
  /// Tells this job from others on the host.
  const char *job;
};
} // namespace

/// The innermost launcher comes first: torchrun and mpirun run inside Slurm.
constexpr Launcher kLaunchers[] = {
    {"MOE_RANK", "MOE_WORLD_SIZE", "", ""},
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ""},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", ""}};

static std::string getText(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

static Result<int> getNumber(const char *name, const char *fallback = "") {
  std::string text = getText(name);
  if (text.empty())
    text = fallback;
  int number = -1;
  auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0' || number < 0)
    return fail("expected the variable ", name, " to be a number, found '",
                text, "'");
  return number;
}

/// The first host of a list such as `gpu[03-05,09],login`.
static std::string getFirstHost(const std::string &list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

/// Empty if the launcher does not say where rank 0 is.
static Result<std::string> findAddress(const Launcher &launcher) {
  if (getText(launcher.localSize) == getText(launcher.size)) {
    std::string job = getText(launcher.job);
    return "@moe-mlir." + (job.empty() ? std::to_string(getppid()) : job);
  }
  // torchrun's own store listens on MASTER_PORT.
  if (std::string host = getText("MASTER_ADDR"); !host.empty()) {
    MOE_ASSIGN(int port, getNumber("MASTER_PORT", "29500"));
    return host + ":" + std::to_string(int64_t{port} + 1);
  }
  std::string nodes = getText("SLURM_STEP_NODELIST");
  if (nodes.empty())
    nodes = getText("SLURM_JOB_NODELIST");
  if (nodes.empty())
    return std::string();
  constexpr int64_t kFirstPort = 20000;
  constexpr int64_t kNumPorts = 9000;
  MOE_ASSIGN(int64_t job, getNumber("SLURM_JOB_ID", "0"));
  MOE_ASSIGN(int64_t step, getNumber("SLURM_STEP_ID", "0"));
  return getFirstHost(nodes) + ":" +
         std::to_string(kFirstPort + (job * 31 + step) % kNumPorts);
}

Result<Membership> moert::findMembership() {
  for (const Launcher &launcher : kLaunchers) {
    if (getText(launcher.rank).empty() || getText(launcher.size).empty())
      continue;
    Membership membership;
    membership.origin = launcher.size;
    MOE_ASSIGN(membership.rank, getNumber(launcher.rank));
    MOE_ASSIGN(membership.size, getNumber(launcher.size));
    if (membership.rank >= membership.size)
      return fail("expected ", launcher.rank, " (", membership.rank,
                  ") to be below ", launcher.size, " (", membership.size, ")");
    if (&launcher == kLaunchers) {
      MOE_ASSIGN(membership.socket, getNumber("MOE_SOCKET"));
    } else {
      MOE_ASSIGN(membership.address, findAddress(launcher));
    }
    return membership;
  }
  return Membership();
}
