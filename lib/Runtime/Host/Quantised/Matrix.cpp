//===- Matrix.cpp - The values of a quantised matrix ----------------------===//

#include "Matrix.h"

#include "MoeRuntime/Rounding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

using namespace moert;
using namespace moert::quantised;

/// The groups of 2^`shift` indices that `range` touches.
static Range coarsen(Range range, int shift) {
  int64_t first = range.first >> shift;
  return {first, ((range.first + range.count - 1) >> shift) - first + 1};
}

static void addToWords(std::vector<uint8_t> &bytes, uint32_t term) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(term)) {
    uint32_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof(word));
    word += term;
    std::memcpy(&bytes[at], &word, sizeof(word));
  }
}

Status Plane::readBits(const Checkpoint &checkpoint, int64_t slot, Range rows,
                       int64_t step, Range columns, uint8_t *into) const {
  const int64_t pack = getPack();
  const bool isNibble = pack > elementBytes;
  const int shift = __builtin_ctzll(pack);
  const int rowShift = storage.packing == Storage::OfRows ? shift : 0;
  const int columnShift = shift - rowShift;
  const Range storedRows =
      coarsen({rows.first, (rows.count - 1) * step + 1}, rowShift);
  const Range storedColumns = coarsen(columns, columnShift);
  const Range outer = storage.isTransposed ? storedColumns : storedRows;
  const Range inner = storage.isTransposed ? storedRows : storedColumns;
  const int64_t rowBytes =
      elementBytes * (storage.isTransposed ? 1 : inner.count);
  const int64_t columnBytes =
      elementBytes * (storage.isTransposed ? inner.count : 1);

  std::vector<uint8_t> bytes(outer.count * inner.count * elementBytes);
  MOE_TRY(checkpoint.readRaw(
      tensor,
      {(slot * slotStride + outer.first * shape[1] + inner.first) *
           elementBytes,
       inner.count * elementBytes, outer.count, shape[1] * elementBytes},
      bytes.data()));
  if (subtracted)
    addToWords(bytes, subtracted);
  for (int64_t i = 0; i < rows.count; ++i, into += columns.count) {
    const int64_t n = rows.first + i * step;
    const uint8_t *row =
        &bytes[((n >> rowShift) - storedRows.first) * rowBytes];
    if (pack == 1 && columnBytes == 1) {
      std::copy_n(row, columns.count, into);
      continue;
    }
    for (int64_t j = columns.first; j < columns.getEnd(); ++j) {
      uint64_t place = (rowShift ? n : j) & (pack - 1);
      if (storage.isShuffled)
        place = place / 2 + place % 2 * pack / 2;
      uint8_t byte =
          row[((j >> columnShift) - storedColumns.first) * columnBytes +
              (isNibble ? place / 2 : place)];
      into[j - columns.first] = isNibble ? byte >> place % 2 * 4 & 15 : byte;
    }
  }
  return {};
}

Status Plane::readScales(const Checkpoint &checkpoint, int64_t slot, Range rows,
                         Range columns, std::vector<float> &values) const {
  values.resize(rows.count * columns.count);
  if (storage.number != Number::Float) {
    std::array<float, 256> table{};
    for (int byte = 0; byte < 256; ++byte)
      table[byte] = storage.number == Number::E4M3
                        ? getSpec(Codec::E4M3).decode(byte)
                    : byte == 255 ? NAN
                                  : std::ldexp(1.0F, byte - 127);
    std::vector<uint8_t> bytes(values.size());
    MOE_TRY(readBits(checkpoint, slot, rows, 1, columns, bytes.data()));
    std::transform(bytes.begin(), bytes.end(), values.begin(),
                   [&](uint8_t byte) { return table[byte]; });
    return {};
  }
  const bool isTransposed = storage.isTransposed;
  const MatrixView view{tensor,
                        stored,
                        slot * slotStride,
                        isTransposed ? 1 : shape[1],
                        isTransposed ? shape[1] : 1,
                        shape[isTransposed],
                        shape[!isTransposed]};
  MatrixView::Values read;
  MOE_TRY(view.read(checkpoint, rows, columns, DType::F32, read));
  const auto *from = reinterpret_cast<const float *>(read.bytes.data());
  for (int64_t n = 0; n < rows.count; ++n)
    for (int64_t j = 0; j < columns.count; ++j)
      values[n * columns.count + j] =
          from[n * read.rowStride + j * read.depthStride];
  return {};
}

Result<std::vector<float>> SlotNumbers::read(const Checkpoint &checkpoint,
                                             int64_t slot) const {
  std::vector<float> numbers(count);
  MOE_TRY(checkpoint.read(tensor, stored, isForEachSlot ? slot * count : 0,
                          count, DType::F32, numbers.data()));
  return numbers;
}

Status Matrix::readValues(const Checkpoint &checkpoint, int64_t slot,
                          Range rows, int64_t step,
                          const QuantisedRequest &request,
                          QuantisedPart &result) const {
  MOE_TRY(values.readBits(checkpoint, slot, rows, step, request.columns,
                          result.values.data()));
  if (!offset || request.format.codec != format.codec)
    return {};
  // Of a byte that holds one integer of 4 bits, all bits count.
  const bool isNibble = values.getPack() > values.elementBytes;
  uint8_t used = 0;
  for (uint8_t &value : result.values)
    used |= value = (value + offset) & (isNibble ? 15 : 255);
  if (used >> format.getCodec().bits)
    return fail(checkpoint.getPath(), ": expected tensor '", values.tensor,
                "' to hold integers from -8 to 7, as 'num_bits' says");
  return {};
}

Status Matrix::readSecondScales(const Checkpoint &checkpoint, int64_t slot,
                                Range rows, int64_t step,
                                QuantisedPart &result) const {
  MOE_ASSIGN(std::vector<float> numbers, secondScales->read(checkpoint, slot));
  for (int64_t n = 0; n < rows.count; ++n) {
    float number =
        numbers[(rows.first + n * step) * secondScales->count / numRows];
    number = divides ? 1 / number : number;
    if (!result.secondScales.empty())
      result.secondScales[n] = number;
    else
      for (int64_t g = 0; g < result.numGroups; ++g)
        result.scales[n * result.numGroups + g] *= number;
  }
  return {};
}

Status Matrix::read(const Checkpoint &checkpoint,
                    const QuantisedRequest &request,
                    QuantisedPart &result) const {
  const MatrixView &view = request.matrix;
  const int64_t rowStride = isTransposed ? 1 : depth;
  const int64_t slot = getSlot(view);
  const int64_t step = view.rowStride / rowStride;
  const Range rows{view.origin % (numRows * depth) / rowStride +
                       request.rows.first * step,
                   request.rows.count};
  const int64_t firstGroup = result.prepare(request);
  const Range used{firstGroup, result.numGroups};
  if (!groups.empty())
    std::copy_n(&groups[slot * depth + request.columns.first],
                request.columns.count, result.groups.begin());
  if (request.needsValues)
    MOE_TRY(readValues(checkpoint, slot, rows, step, request, result));

  auto getBlock = [&](int64_t n) {
    const int64_t row = rows.first + n * step;
    return row / partRows * divideUp(partRows, blockRows) +
           row % partRows / blockRows;
  };
  const Range blocks{getBlock(0), getBlock(rows.count - 1) - getBlock(0) + 1};
  std::vector<float> factors;
  std::vector<uint8_t> points(blocks.count * used.count);
  MOE_TRY(scales.readScales(checkpoint, slot, blocks, used, factors));
  if (zeros)
    MOE_TRY(zeros->readBits(checkpoint, slot, blocks, 1, used, points.data()));
  for (uint8_t &point : points)
    point = (point + zerosOffset) & ((1 << format.getCodec().bits) - 1);
  for (int64_t n = 0; n < rows.count; ++n) {
    int64_t from = (getBlock(n) - blocks.first) * used.count;
    std::copy_n(&factors[from], used.count, &result.scales[n * used.count]);
    if (zeros)
      std::copy_n(&points[from], used.count, &result.zeros[n * used.count]);
  }
  return secondScales ? readSecondScales(checkpoint, slot, rows, step, result)
                      : Status();
}

Status Matrix::decode(const Checkpoint &checkpoint, Range lines, Range inLine,
                      std::vector<float> &weights) const {
  const int64_t slotLines = isTransposed ? depth : numRows;
  weights.resize(lines.count * inLine.count);
  float *into = weights.data();
  for (int64_t line = lines.first; line < lines.getEnd();) {
    const Range own{line % slotLines, std::min(slotLines - line % slotLines,
                                               lines.getEnd() - line)};
    const MatrixView view{"",
                          shape,
                          line / slotLines * numRows * depth,
                          isTransposed ? 1 : depth,
                          isTransposed ? numRows : 1,
                          numRows,
                          depth};
    QuantisedPart part;
    MOE_TRY(read(checkpoint,
                 {view, format, isTransposed ? inLine : own,
                  isTransposed ? own : inLine},
                 part));
    const std::vector<float> decoded = part.decode(format);
    for (int64_t i = 0; i < own.count; ++i)
      for (int64_t j = 0; j < inLine.count; ++j)
        *into++ =
            decoded[isTransposed ? j * own.count + i : i * inLine.count + j];
    line += own.count;
  }
  return {};
}
