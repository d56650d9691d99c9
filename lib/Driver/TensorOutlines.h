//===- TensorOutlines.h - Tensors without their values ----------*- C++ -*-===//

#ifndef DRIVER_TENSOROUTLINES_H
#define DRIVER_TENSOROUTLINES_H

#include "MoeRuntime/Checkpoint.h"
#include "Runtime/Host/Shape.h"

#include <map>

namespace mlir::moe::driver {

/// The names, types and shapes of tensors that another process holds.
class TensorOutlines : public moert::TensorCatalog {
public:
  using Map = std::map<std::string, moert::StoredTensor, std::less<>>;

  explicit TensorOutlines(Map tensors) : tensors(std::move(tensors)) {}

  const std::string &getPath() const override { return name; }

  bool contains(const std::string &tensor) const override {
    return tensors.count(tensor) != 0;
  }

  std::vector<std::string> getNames(std::string_view prefix) const override {
    std::vector<std::string> names;
    for (auto entry = tensors.lower_bound(prefix);
         entry != tensors.end() && entry->first.rfind(prefix, 0) == 0; ++entry)
      names.push_back(entry->first);
    return names;
  }

  moert::Result<moert::StoredTensor>
  describe(const std::string &tensor) const override {
    if (!contains(tensor))
      return moert::fail("'", name, "' has no tensor '", tensor, "'",
                         moert::kAdviceOnMismatch);
    return tensors.at(tensor);
  }

  moert::Status check(const std::string &tensor,
                      const moert::Shape &shape) const override {
    MOE_ASSIGN(moert::StoredTensor stored, describe(tensor));
    return moert::checkWeightShape(name, tensor, shape, stored.shape);
  }

  moert::Status readRuns(const std::string &tensor, const moert::Shape &,
                         const Runs &, moert::DType, void *) const override {
    return moert::fail("the values of tensor '", tensor, "' were not given");
  }

private:
  /// What messages call them, in place of a path.
  std::string name = "tensors";
  Map tensors;
};

} // namespace mlir::moe::driver

#endif // DRIVER_TENSOROUTLINES_H
