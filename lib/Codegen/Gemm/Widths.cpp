//===- Widths.cpp - A mainloop for each number of rows --------------------===//

#include "Codegen/Gemm/Widths.h"

using namespace mlir;
using namespace mlir::moe;

/// Each width is a loop to compile. A group of several tiles fills them by more
/// than half, and a smaller group waits for its weights at any width.
SmallVector<int64_t> moe::listWidths(int64_t most, int64_t step,
                                     int64_t narrowest) {
  SmallVector<int64_t> widths;
  for (int64_t width = step; width <= most; width += step)
    if (width >= std::min(most, narrowest) &&
        (widths.empty() || width >= most / 2))
      widths.push_back(width);
  return widths;
}

Vals moe::chooseWidth(Val numRows, ArrayRef<int64_t> widths,
                      function_ref<Vals(int64_t)> multiply) {
  if (widths.size() == 1)
    return multiply(widths[0]);
  size_t half = widths.size() / 2;
  return numRows.builder().choose(
      numRows > widths[half - 1],
      [&] { return chooseWidth(numRows, widths.drop_front(half), multiply); },
      [&] { return chooseWidth(numRows, widths.take_front(half), multiply); });
}
