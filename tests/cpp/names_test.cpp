// What people type, and the limits on what they ask for.
#include "core/units.hpp"
#include "samples.hpp"

namespace widelane::test {
namespace {

TEST(Names, CodecsInAnyCase) {
  EXPECT_EQ(Codec::parse(" Fixed : 4 ").spec(), "fixed:4");
  for (const char* spec : {"raw", "lossless", "auto", "fixed:2", "fixed:8"})
    EXPECT_EQ(Codec::parse(spec).spec(), spec);
  for (const char* spec : {"fixed", "fixed:1", "fixed:9", "fixed:4.5", "fixed:44"}) {
    EXPECT_TRUE(refuses("2 to 8 bits", [&] { Codec::parse(spec); }));
  }
  EXPECT_TRUE(refuses("unknown codec 'zstd'", [] { Codec::parse("zstd"); }));
  EXPECT_FALSE(Codec{}.is_lossy());
}

TEST(Names, BoundsReadBackExactly) {
  EXPECT_EQ(Codec::parse("Bounded: 2").spec(), "bounded:2");
  EXPECT_EQ(Codec::parse("bounded:1E-3").spec(), "bounded:0.001");
  EXPECT_EQ(Codec::parse("bounded:+.5").bound, 0.5);
  EXPECT_EQ(Codec::parse("bounded:-0").spec(), "bounded:0");
  EXPECT_FALSE(Codec::parse("bounded:0").is_lossy());
  for (const double bound : {0.1, 1.0 / 3, 5e-324, 1.7976931348623157e308}) {
    const Codec codec{.kind = Codec::Kind::kBounded, .bound = bound};
    EXPECT_EQ(Codec::parse(codec.spec()), codec);
    EXPECT_TRUE(codec.is_lossy());
  }
  for (const auto& fault : {std::pair("bounded", "missing"),
                            {"bounded: ", "missing"},
                            {"bounded:-1", "negative"},
                            {"bounded:nan", "not a number"},
                            {"bounded:0,5", "not a number"},
                            {"bounded:1%", "not a number"},
                            {"bounded:inf", "infinite"},
                            {"bounded:1e999", "range"}}) {
    EXPECT_TRUE(refuses(fault.second, [&] { Codec::parse(fault.first); })) << fault.first;
  }
}

TEST(Names, Dtypes) {
  EXPECT_EQ(parse_dtype("BF16"), DType::kBFloat16);
  EXPECT_EQ(parse_dtype(name_of(DType::kFloat8E4M3)), DType::kFloat8E4M3);
  EXPECT_TRUE(refuses("float12", [] { parse_dtype("float12"); }));
}

TEST(Names, SizesNeverConfuseBitsWithBytes) {
  EXPECT_EQ(parse_bytes("8GiB"), 8ULL << 30);
  EXPECT_EQ(parse_bytes("1.5 GB"), 1'500'000'000);
  EXPECT_EQ(parse_bytes("4096B"), 4096);
  for (const char* text : {"8", "8Gb", "8 Gbit", "-1GiB", "GiB", "", "1e30GiB", "nanGB"}) {
    EXPECT_THROW(parse_bytes(text), Error) << text;
  }
}

TEST(Limits, ShapesPastThemAreRefused) {
  EXPECT_EQ(size_of(DType::kUInt8, {kMaxElements}), kMaxElements);
  for (const Shape& shape : {Shape{kMaxElements + 1},
                             {-1},
                             {0, kMaxElements, 2},
                             {1LL << 62, 4},
                             Shape(kMaxRank + 1, 1)}) {
    EXPECT_THROW(max_frame_bytes({}, DType::kUInt8, shape), Error);
  }
  EXPECT_TRUE(refuses("1 to 1024", [] { set_cpu_threads(0); }));
}

}  // namespace
}  // namespace widelane::test
