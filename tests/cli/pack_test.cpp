// Tests that need too many runs to go through the command: every truncation and every bit flip.
#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "files/input_file.hpp"
#include "files/output_file.hpp"
#include "files/packing.hpp"
#include "widelane/files.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

using Values = std::vector<std::vector<std::byte>>;

fs::path golden(const std::string& name) { return fs::path(WIDELANE_GOLDEN_PACKS) / name; }

Values values_in(const fs::path& path) {
  const TensorFile file(path);
  Values values;
  for (std::size_t i = 0; i < file.tensors().size(); ++i) values.push_back(file.read(i));
  return values;
}

/// Damages a copy of the golden file that the parameter names.
class Damage : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    fs::create_directory(folder_);
    fs::copy_file(golden(GetParam()), damaged_);
    fs::permissions(damaged_, fs::perms::owner_write, fs::perm_options::add);
  }

  void TearDown() override { fs::remove_all(folder_); }

  void for_each_truncation(const std::function<void()>& check) const {
    for (std::uintmax_t size = fs::file_size(damaged_); size-- > 0 && !HasFailure();) {
      SCOPED_TRACE("cut to " + std::to_string(size));
      fs::resize_file(damaged_, size);
      check();
    }
  }

  void for_each_bit_flip(const std::function<void()>& check) const {
    const std::string bytes = InputFile(damaged_).read(0, fs::file_size(damaged_));
    std::fstream file(damaged_, std::ios::in | std::ios::out | std::ios::binary);
    for (std::streamoff at = 0; at < std::ssize(bytes) && !HasFailure(); ++at) {
      for (int bit = 0; bit < 8; ++bit) {
        SCOPED_TRACE("byte " + std::to_string(at) + ", bit " + std::to_string(bit));
        file.seekp(at).put(static_cast<char>(bytes[at] ^ (1 << bit))).flush();
        check();
      }
      file.seekp(at).put(bytes[at]).flush();
    }
  }

  void expect_no_output() const {
    EXPECT_EQ(std::distance(fs::directory_iterator(folder_), fs::directory_iterator()), 1);
  }

  const fs::path folder_ = temporary_in(testing::TempDir());
  const fs::path damaged_ = folder_ / "damaged";
  const fs::path output_ = folder_ / "output";
};

using DamagedPack = Damage;

TEST_P(DamagedPack, EveryTruncationIsRefused) {
  for_each_truncation([&] {
    EXPECT_THROW(unpack(damaged_, output_), FormatError);
    EXPECT_THROW(inspect(damaged_, false), FormatError);
    expect_no_output();
  });
}

TEST_P(DamagedPack, EveryBitFlipFailsVerification) {
  ASSERT_EQ(inspect(damaged_, true).kind, "pack");
  for_each_bit_flip([&] { EXPECT_THROW(inspect(damaged_, true), FormatError); });
}

INSTANTIATE_TEST_SUITE_P(Golden, DamagedPack,
                         testing::Values("lossless.wl", "fixed.wl", "fortran.wl", "npz.wl",
                                         "shards.wl"));

// Packs of shards are left out for speed: every shard before the damage would be synced to disk.
using DamagedPackOfOneFile = Damage;

TEST_P(DamagedPackOfOneFile, EveryBitFlipIsRefusedWithoutOutput) {
  for_each_bit_flip([&] {
    EXPECT_THROW(unpack(damaged_, output_), FormatError);
    expect_no_output();
  });
}

INSTANTIATE_TEST_SUITE_P(Golden, DamagedPackOfOneFile, testing::Values("raw.wl", "npz.wl"));

using DamagedInput = Damage;

TEST_P(DamagedInput, EveryTruncationIsRefused) {
  for_each_truncation([&] {
    EXPECT_THROW(pack(damaged_, output_), FormatError);
    expect_no_output();
  });
}

// Only npz has checksums. The others may turn into different files, but never into larger ones.
TEST_P(DamagedInput, EveryBitFlipIsRefusedOrReadWithinTheFile) {
  const Values original = values_in(damaged_);
  const bool has_checksums = inspect(damaged_, true).kind == "npz";
  for_each_bit_flip([&] {
    try {
      inspect(damaged_, true);
    } catch (const FormatError&) {
      return;
    }
    const Values values = values_in(damaged_);
    if (has_checksums) {
      EXPECT_EQ(values, original);
    } else {
      std::size_t bytes = 0;
      for (const auto& tensor : values) bytes += tensor.size();
      EXPECT_LT(bytes, fs::file_size(damaged_));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Golden, DamagedInput,
                         testing::Values("raw.safetensors", "fortran.npy", "npz.npz"));

TEST(TensorFile, GivesRowMajorLittleEndianValues) {
  for (const char* name : {"fortran.npy", "fortran.wl"}) {
    const TensorFile file(golden(name));
    ASSERT_EQ(file.tensors().size(), 1U);
    EXPECT_EQ(file.tensors()[0].dtype, DType::kInt32);
    ASSERT_EQ(file.tensors()[0].shape, (Shape{24, 32}));
    const std::vector<std::byte> bytes = file.read(0);
    for (std::size_t i = 0; i < bytes.size() / 4; ++i) {
      std::uint32_t value = 0;
      std::memcpy(&value, &bytes[4 * i], 4);
      ASSERT_EQ(value, i % 7) << name << ", element " << i;
    }
  }
}

TEST(TensorFile, ReadsInAnyOrder) {
  const Values values = values_in(golden("shards"));
  const TensorFile file(golden("shards.wl"));
  ASSERT_EQ(file.tensors().size(), 3U);
  for (const std::size_t index : {2, 0, 1, 1, 0, 2}) EXPECT_EQ(file.read(index), values.at(index));
  EXPECT_THROW(static_cast<void>(file.read(3)), Error);
}

TEST(TensorFile, FindsTensorsByNameAndChecksTheirOutputs) {
  const TensorFile file(golden("folder.wl"));
  const std::size_t index = file.find("eighth");
  const TensorInfo& info = file.tensors()[index];
  EXPECT_EQ(info.member, "text/model.safetensors");
  EXPECT_EQ(file.read(index), values_in(golden("folder")).at(index));
  for (const char* absent_or_twice : {"absent", "ids"})
    EXPECT_THROW(static_cast<void>(file.find(absent_or_twice)), Error);
  std::vector<std::byte> out(size_of(info.dtype, info.shape));
  EXPECT_THROW(file.read(index, {out.data(), DType::kUInt8, info.shape}), Error);
  EXPECT_THROW(file.read(index, {out.data(), info.dtype, info.shape, {}, {1, 32}}), Error);
}

}  // namespace
}  // namespace widelane::files
