//===- MatrixView.cpp - One matrix within a tensor ------------------------===//

#include "MoeRuntime/MatrixView.h"

#include <array>

using namespace moert;

/// Reads the longest runs that the tensor has, even if every second row of them
/// is another matrix's.
Status MatrixView::read(const TensorSource &source, Range rows, Range columns,
                        DType type, Values &values) const {
  TensorSource::Runs runs{origin + rows.first * rowStride +
                              columns.first * depthStride,
                          columns.count, rows.count, rowStride};
  values.rowStride = runs.count;
  values.depthStride = 1;
  if (depthStride > 1 || depth == 1) {
    runs = {runs.first, (rows.count - 1) * rowStride + 1, columns.count,
            depthStride};
    values.rowStride = rowStride;
    values.depthStride = runs.count;
  }
  values.bytes.resize(runs.count * runs.numRuns * sizeOf(type));
  return source.readRuns(name, shape, runs, type, values.bytes.data());
}

int64_t QuantisedPart::prepare(const QuantisedRequest &request) {
  const WeightFormat &format = request.format;
  Range span =
      format.isActOrder ? Range{0, request.matrix.depth} : request.columns;
  int64_t first = format.getGroupOf(span.first);
  numGroups = format.getGroupOf(span.getEnd() - 1) - first + 1;
  values.resize(request.needsValues ? request.rows.count * request.columns.count
                                    : 0);
  scales.resize(request.rows.count * numGroups);
  secondScales.assign(format.hasSecondScales() ? request.rows.count : 0, 1);
  zeros.assign(scales.size(), format.getCodec().zeroPoint);
  groups.resize(request.columns.count);
  for (int64_t j = 0; j < request.columns.count; ++j)
    groups[j] = static_cast<int32_t>(
        format.getGroupOf(request.columns.first + j) - first);
  return first;
}

std::vector<float> QuantisedPart::decode(const WeightFormat &format) const {
  const CodecSpec &codec = format.getCodec();
  std::array<float, 256> table{};
  for (size_t bits = 0; bits < table.size(); ++bits)
    table[bits] = codec.decode(bits);
  std::vector<float> weights(values.size());
  for (size_t at = 0, n = 0; at < weights.size(); ++n) {
    const float second = secondScales.empty() ? 1 : secondScales[n];
    for (int32_t group : groups) {
      const size_t own = n * numGroups + group;
      weights[at] =
          (table[values[at]] - table[zeros[own]]) * scales[own] * second;
      ++at;
    }
  }
  return weights;
}
