//===- Console.h - What goes to standard error ------------------*- C++ -*-===//

#ifndef MOE_RUN_CONSOLE_H
#define MOE_RUN_CONSOLE_H

#include "MoeDialect/Driver/Observer.h"
#include "MoeRuntime/Result.h"

#include <atomic>

namespace moerun {

void note(const llvm::Twine &message);
/// From now on, a note that repeats an earlier one is left out.
void giveNotesOnce();
/// A line that stays, for a step of a long run.
void printProgress(const llvm::Twine &step);
void printError(const llvm::Twine &message);

/// Fails if anything that was printed on standard output has been lost.
moert::Status flushStandardOutput();

/// Makes room on a terminal for other output.
void clearProgress();

/// Prints notes. During a task, a terminal has a line that says what is being
/// done, with a percentage if its total is known.
class Console : public mlir::moe::driver::Observer {
public:
  explicit Console(bool showsProgress = true);

  void note(const llvm::Twine &message) override { moerun::note(message); }
  void beginTask(const llvm::Twine &task, size_t size) override;
  void advanceTask(size_t amount) override;
  void endTask() override;

private:
  bool showsProgress;
  std::string doing;
  size_t total = 0;
  std::atomic<size_t> done = 0;
};

} // namespace moerun

#endif // MOE_RUN_CONSOLE_H
