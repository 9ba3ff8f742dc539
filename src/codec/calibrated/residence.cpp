#include "codec/calibrated/residence.hpp"

#include <algorithm>
#include <fstream>
#include <system_error>

#include "codec/calibrated/basis.hpp"
#include "codec/fixed/arithmetic.hpp"
#include "core/gpu.hpp"
#include "format/errors.hpp"

namespace widelane {

class Profile::State::Arrays {
 public:
  Arrays(Device device, Stream stream) : device_(device), stream_(stream) {}

  /// Returns the values' address on the device. For the CPU that is in the file's own bytes, with
  /// no copy.
  template <class T>
  const T* add(std::span<const T> values) {
    if (!device_.is_cuda() || values.empty()) return values.data();
    on_gpu_.push_back(
        gpu::allocate(values.size_bytes(), device_, stream_, gpu::Lifetime::kLasting));
    gpu::copy(on_gpu_.back().get(), values.data(), values.size_bytes(), stream_);
    gpu::synchronize(stream_);
    bytes += values.size_bytes();
    return reinterpret_cast<const T*>(on_gpu_.back().get());
  }

  const void* add_matrix(std::span<const u16> halves) {
    if (device_.is_cuda()) return add(halves);
    std::vector<float>& floats = widened_.emplace_back(halves.size());
    std::ranges::transform(halves, floats.begin(),
                           [](u16 half) { return fixed::Float16::widen(half); });
    bytes += floats.size() * sizeof(float);
    return floats.data();
  }

  /// Only its pointers are used, and its rank, which says how much of the basis is on the device.
  calibrated::Section section{};
  std::size_t bytes = 0;

 private:
  Device device_;
  Stream stream_;
  std::vector<gpu::Memory> on_gpu_;
  std::vector<std::vector<float>> widened_;
};

Profile::State::State(std::vector<std::byte> file)
    : bytes(std::move(file)), contents(read_profile(bytes)), tables_(contents.slots) {}

std::shared_ptr<const void> Profile::State::place(u32 index, Device device, Stream stream,
                                                  calibrated::Section& section) {
  const std::lock_guard lock(mutex_);
  auto& shared = placed_[{device.index, kMaxGroups}];
  if (!shared) {
    auto arrays = std::make_shared<Arrays>(device, stream);
    arrays->section.tables = arrays->add(std::span(&tables_, 1));
    arrays->section.token_features = arrays->add(contents.token_features);
    arrays->section.emphasis = arrays->add(contents.emphasis);
    shared = std::move(arrays);
  }
  auto& own = placed_[{device.index, index}];
  if (!own || own->section.rank < section.rank) {
    own.reset();
    const ProfileGroup& group = contents.groups[index];
    auto arrays = std::make_shared<Arrays>(device, stream);
    calibrated::Section& made = arrays->section;
    made.pairs = arrays->add(group.pairs);
    made.frequencies = arrays->add(group.frequencies);
    made.mean = arrays->add(group.mean);
    made.scale = arrays->add(group.scale);
    made.spreads = arrays->add(group.spreads);
    made.fisher = arrays->add_matrix(group.fisher);
    made.importance = group.importance.empty() ? nullptr : arrays->add(group.importance);
    made.basis =
        arrays->add_matrix(calibrated::expand_basis(group, contents.features, section.rank));
    made.rank = section.rank;
    own = std::move(arrays);
  }
  section.tables = shared->section.tables;
  section.token_features = shared->section.token_features;
  section.emphasis = shared->section.emphasis;
  section.pairs = own->section.pairs;
  section.frequencies = own->section.frequencies;
  section.mean = own->section.mean;
  section.scale = own->section.scale;
  section.spreads = own->section.spreads;
  section.importance = own->section.importance;
  section.fisher = own->section.fisher;
  section.basis = own->section.basis;
  return own;
}

std::size_t Profile::State::resident_bytes(Device device) {
  const std::lock_guard lock(mutex_);
  std::size_t total = 0;
  for (const auto& [key, arrays] : placed_) {
    if (key.first == device.index && arrays) total += arrays->bytes;
  }
  return total;
}

Profile::Profile(std::vector<std::byte> bytes)
    : state_(std::make_shared<State>(std::move(bytes))) {}

Profile Profile::load(const std::filesystem::path& path) {
  std::error_code failure;
  const u64 size = std::filesystem::file_size(path, failure);
  if (failure) throw Error("cannot read the profile " + path.string() + ": " + failure.message());
  std::ifstream file(path, std::ios::binary);
  const auto first = [&](u64 count) {
    std::vector<std::byte> bytes(count);
    if (!file.seekg(0).read(reinterpret_cast<char*>(bytes.data()), count)) {
      files::fail_io("read the profile", path);
    }
    return bytes;
  };
  return files::within(path.string(), [&] {
    // Check the first bytes now, so that a model's weights, named by mistake, are not read whole.
    screen_profile(first(lesser<u64>(size, 256)));
    return Profile(first(size));
  });
}

std::uint64_t Profile::fingerprint() const { return state_->contents.fingerprint; }
std::string_view Profile::notes() const { return state_->contents.notes; }
std::span<const std::byte> Profile::bytes() const { return state_->bytes; }
std::size_t Profile::resident_bytes(Device device) const { return state_->resident_bytes(device); }

}  // namespace widelane
