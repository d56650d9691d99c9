//===- Console.cpp - What goes to standard error --------------------------===//

#include "Console.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/raw_ostream.h"

#include <mutex>

using namespace moerun;

/// Replaces the line of progress. One write keeps the ranks' lines whole.
static void print(const llvm::Twine &text, bool isProgress) {
  static std::mutex mutex;
  static size_t width = 0;
  std::lock_guard<std::mutex> lock(mutex);
  std::string line = text.str();
  std::string blank = width ? '\r' + std::string(width, ' ') + '\r' : "";
  width = isProgress ? line.size() : 0;
  llvm::errs() << blank + line;
}

static std::atomic<bool> givesNotesOnce = false;

void moerun::giveNotesOnce() { givesNotesOnce = true; }

void moerun::note(const llvm::Twine &message) {
  static std::mutex mutex;
  static llvm::StringSet<> given;
  std::lock_guard<std::mutex> lock(mutex);
  if (given.insert(message.str()).second || !givesNotesOnce)
    print("moe-run: note: " + message + "\n", /*isProgress=*/false);
}

void moerun::printProgress(const llvm::Twine &step) {
  print("moe-run: " + step + "\n", /*isProgress=*/false);
}

void moerun::printError(const llvm::Twine &message) {
  print("moe-run: error: " + message + "\n", /*isProgress=*/false);
}

moert::Status moerun::flushStandardOutput() {
  llvm::outs().flush();
  std::error_code error = llvm::outs().error();
  llvm::outs().clear_error();
  if (error)
    return moert::fail("cannot write to standard output: ", error.message());
  return {};
}

void moerun::clearProgress() { print("", /*isProgress=*/false); }

Console::Console(bool showsProgress)
    : showsProgress(showsProgress &&
                    llvm::sys::Process::StandardErrIsDisplayed()) {}

void Console::beginTask(const llvm::Twine &task, size_t size) {
  doing = task.str();
  total = size;
  done = 0;
  if (showsProgress)
    print(doing + "...", /*isProgress=*/true);
}

void Console::advanceTask(size_t amount) {
  if (!showsProgress || total == 0)
    return;
  size_t before = done.fetch_add(amount);
  size_t percent = 100 * (before + amount) / total;
  if (percent > 100 * before / total)
    print(doing + "... " + llvm::Twine(percent) + "%", /*isProgress=*/true);
}

void Console::endTask() {
  if (showsProgress)
    clearProgress();
}
