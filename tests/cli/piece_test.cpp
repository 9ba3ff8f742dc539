#include "files/piece.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "files/fields.hpp"
#include "files/layout.hpp"

namespace widelane::files {
namespace {

using Shapes = std::vector<Shape>;

Shapes pieces_of(const Shape& shape, bool fortran_order, std::size_t max_elements) {
  Shapes pieces;
  for_each_piece(shape, fortran_order, max_elements,
                 [&](const Shape& piece) { pieces.push_back(piece); });
  return pieces;
}

/// Whether `piece` can start at element `at` of a row-major tensor, and be one run of its bytes.
bool is_a_run(const Shape& piece, const Shape& shape, std::int64_t at) {
  bool whole = true;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (!whole && piece[axis] != 1) return false;
    if (at % shape[axis] + piece[axis] > shape[axis]) return false;
    whole = whole && piece[axis] == shape[axis];
    at /= shape[axis];
  }
  return true;
}

TEST(Piece, ATensorThatFitsIsOnePiece) {
  EXPECT_EQ(pieces_of({3, 4, 5}, false, 60), (Shapes{{3, 4, 5}}));
  EXPECT_EQ(pieces_of({}, false, 1), Shapes(1));
}

TEST(Piece, AnEmptyTensorHasNone) { EXPECT_TRUE(pieces_of({1 << 30, 0, 5}, false, 60).empty()); }

TEST(Piece, CutsKeepGroupsOfRowsWhole) {
  EXPECT_EQ(pieces_of({1200, 10}, false, 7000), (Shapes{{512, 10}, {512, 10}, {176, 10}}));
  EXPECT_EQ(pieces_of({2, 150}, false, 140), (Shapes{{1, 128}, {1, 22}, {1, 128}, {1, 22}}));
}

TEST(Piece, RandomShapesAreTiledInEitherOrder) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int round = 0; round < 2000; ++round) {
    Shape shape(1 + random() % 4);
    for (std::int64_t& size : shape) size = std::uniform_int_distribution(1, 12)(random);
    const std::size_t max_elements = 1 + random() % 700;
    SCOPED_TRACE(testing::PrintToString(shape) + " by " + std::to_string(max_elements));

    Shapes pieces = pieces_of(shape, false, max_elements);
    std::uint64_t at = 0;
    for (const Shape& piece : pieces) {
      ASSERT_EQ(piece.size(), shape.size());
      ASSERT_LE(element_count(piece), max_elements);
      ASSERT_TRUE(is_a_run(piece, shape, static_cast<std::int64_t>(at)));
      at += element_count(piece);
    }
    ASSERT_EQ(at, element_count(shape));

    std::ranges::reverse(shape);
    for (Shape& piece : pieces) std::ranges::reverse(piece);
    ASSERT_EQ(pieces_of(shape, true, max_elements), pieces);
  }
}

TEST(Piece, AFortranViewStridesFromItsFirstAxis) {
  std::vector<std::byte> bytes(24);
  EXPECT_EQ(view_of(bytes, DType::kUInt8, {2, 3, 4}, true).strides, (Shape{1, 2, 6}));
  EXPECT_TRUE(view_of(bytes, DType::kUInt8, {2, 3, 4}, false).strides.empty());
}

TEST(Piece, ByteOrderIsSwappedWithinEachNumber) {
  const auto swapped = [](DType dtype) {
    std::string text = "abcdefgh";
    swap_byte_order(writable_bytes_of(text), dtype);
    return text;
  };
  EXPECT_EQ(swapped(DType::kUInt8), "abcdefgh");
  EXPECT_EQ(swapped(DType::kFloat16), "badcfehg");
  EXPECT_EQ(swapped(DType::kComplex64), "dcbahgfe");
  EXPECT_EQ(swapped(DType::kInt64), "hgfedcba");
}

}  // namespace
}  // namespace widelane::files
