//===- Request.cpp - What the options of moe-shard allow ------------------===//

#include "Transforms/Sharding/Request.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::moe;
using moert::fail;
using moert::Result;

std::string moe::getOptionName(Dispatcher dispatcher) {
  std::string name = stringifyDispatcher(dispatcher).str();
  llvm::replace(name, '_', '-');
  return name;
}

static Result<SmallVector<int64_t>> listEpSizes(StringRef parallel,
                                                int64_t ranks) {
  SmallVector<int64_t> sizes;
  if (parallel == "auto") {
    for (int64_t ep = ranks; ep >= 1; --ep)
      if (ranks % ep == 0)
        sizes.push_back(ep);
    return sizes;
  }
  if (parallel == "ep" || parallel == "tp")
    return SmallVector<int64_t>{parallel == "ep" ? ranks : 1};

  llvm::StringMap<int32_t> given;
  for (StringRef entry : llvm::split(parallel, ',')) {
    auto [axis, number] = entry.split('=');
    int32_t size = 0;
    if ((axis != "tp" && axis != "ep") || number.getAsInteger(10, size) ||
        size < 1 || !given.try_emplace(axis, size).second)
      return fail("expected the sharding auto, tp, ep or tp=A,ep=B, got '",
                  parallel.str(), "'");
  }
  int64_t ep = given.try_emplace("ep", 1).first->second;
  int64_t tp = given.try_emplace("tp", 1).first->second;
  if (ep * tp != ranks)
    return fail("the sharding '", parallel.str(), "' takes ", ep * tp,
                " ranks, not ", ranks);
  return SmallVector<int64_t>{ep};
}

Result<Request> Request::parse(const MoeShardOptions &options) {
  if (options.ranks < 1 || options.ranks > kMaxRanks)
    return fail("expected between 1 and ", kMaxRanks, " ranks, got ",
                options.ranks);
  if (options.chunkTokens < 0 || options.ranksPerNode < 0 ||
      options.maxTokens < 0 || options.residentLayers < 1)
    return fail("expected positive numbers of tokens, ranks per node and "
                "resident layers");
  if (options.chunkTokens > kMaxChoices ||
      llvm::any_of(options.tokenCounts,
                   [](int64_t n) { return n > INT32_MAX; }))
    return fail("expected at most ", kMaxChoices, " tokens in a chunk, and ",
                INT32_MAX, " in a batch");
  Request request;
  MOE_ASSIGN(request.epSizes, listEpSizes(options.parallel, options.ranks));

  const std::string &name = options.dispatcher;
  request.allowsLocal = name == "auto" || name == "local";
  for (Dispatcher dispatcher :
       {Dispatcher::LowLatency, Dispatcher::AllGather, Dispatcher::AllToAll})
    if (name == "auto" || name == getOptionName(dispatcher))
      request.dispatchers.push_back(dispatcher);
  if (!request.allowsLocal && request.dispatchers.empty())
    return fail("expected the dispatcher auto, local, all-gather, all-to-all "
                "or low-latency, got '",
                name, "'");

  std::optional<TokenLayout> layout = symbolizeTokenLayout(options.tokenLayout);
  if (!layout && options.tokenLayout != "auto")
    return fail("expected the token layout replicated or split, got '",
                options.tokenLayout, "'");
  request.tokens = layout.value_or(request.allowsLocal ? TokenLayout::Replicated
                                                       : TokenLayout::Split);
  request.allowsLocal &= request.tokens == TokenLayout::Replicated;
  if (name == "local" && !request.allowsLocal)
    return fail("the local dispatcher needs replicated tokens");
  if (!options.reduce && !request.allowsLocal)
    return fail("only the local dispatcher, with replicated tokens, can leave "
                "the final reduction to the caller");
  if (!options.reduce)
    request.dispatchers.clear();
  if (options.capturable && name == "all-to-all")
    return fail(
        "all-to-all reads counts on the host, so it cannot be captured");
  if (options.capturable)
    llvm::erase(request.dispatchers, Dispatcher::AllToAll);
  // The order of NCCL's sums depends on their size, which two terms cannot
  // show.
  if (options.batchInvariant && options.ranks > (name == "auto" ? 1 : 2)) {
    llvm::erase(request.dispatchers, Dispatcher::AllGather);
    if (name == "all-gather")
      return fail(
          "a batch-invariant layer needs the dispatcher local, all-to-all or "
          "low-latency, which add the ranks' parts in order");
  }
  const std::string &rule = options.pipelining;
  if (!llvm::is_contained({"auto", "always", "never"}, rule))
    return fail("expected the pipelining auto, always or never, got '", rule,
                "'");
  request.pipelining = rule == "auto"     ? Pipelining::Auto
                       : rule == "always" ? Pipelining::Always
                                          : Pipelining::Never;
  return request;
}

Result<TokenLayout> moe::checkShardOptions(const MoeShardOptions &options) {
  MOE_ASSIGN(Request request, Request::parse(options));
  return request.tokens;
}
