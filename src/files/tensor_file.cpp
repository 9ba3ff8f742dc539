#include <algorithm>
#include <optional>
#include <utility>

#include "core/dtype.hpp"
#include "core/gpu.hpp"
#include "files/detect.hpp"
#include "files/layout.hpp"
#include "files/pack_reader.hpp"
#include "files/parallel_read.hpp"
#include "files/piece.hpp"
#include "files/zip_reader.hpp"
#include "format/errors.hpp"
#include "widelane/buffer.hpp"
#include "widelane/files.hpp"
#include "widelane/link.hpp"

namespace widelane {

using namespace files;

class TensorFile::State {
 public:
  explicit State(std::filesystem::path path) : path_(std::move(path)) {
    const std::unique_ptr<Archive> archive = open_archive(path_);
    auto* const pack = dynamic_cast<PackReader*>(archive.get());
    is_zip_ = dynamic_cast<ZipReader*>(archive.get()) != nullptr;
    if (pack != nullptr) pack_.emplace(path_);
    for (Scanner scanner(*archive); scanner.next();) {
      const Member& member = scanner.member();
      for (const TensorEntry& tensor : scanner.layout().tensors) {
        tensors_.push_back(
            {tensor.name, member.name, tensor.dtype, tensor.coded_shape(), tensor.foreign_type});
        places_.push_back({sources_.size(), tensor.offset, tensor.bytes, tensor.big_endian,
                           tensor.fortran_order});
      }
      Source& source = sources_.emplace_back();
      if (pack != nullptr) {
        pack->skip(member.size - scanner.layout().header.size());
        source.records = pack->records();
      } else if (!is_zip_) {
        source.path = archive->paths().at(sources_.size() - 1);
      }
    }
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::vector<TensorInfo>& tensors() const { return tensors_; }

  void read(std::span<const std::size_t> indices, std::span<const TensorView> outs) const {
    ParallelRead reading(outs[0].device);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const Place& place = places_[indices[i]];
      if (is_zip_ || place.big_endian || place.fortran_order) {
        read_through_host(place, outs[i]);
      } else {
        add(place, static_cast<std::byte*>(outs[i].data), reading);
      }
    }
    reading.run();
  }

 private:
  /// Where a member's bytes are: in records of the pack, or in a file of its own.
  struct Source {
    std::vector<ContentRecord> records;
    std::filesystem::path path;
  };
  struct Place {
    std::size_t member;
    std::uint64_t offset, bytes;
    bool big_endian, fortran_order;
  };

  void add(const Place& place, std::byte* to, ParallelRead& reading) const {
    const Source& source = sources_[place.member];
    if (pack_) {
      reading.add(*pack_, source.records, place.offset, {to, place.bytes});
    } else {
      reading.add(source.path, place.offset, {to, place.bytes});
    }
  }

  void read_through_host(const Place& place, const TensorView& out) const {
    std::vector<std::byte> bytes(place.bytes);
    if (is_zip_) {
      ZipReader zip(path_);
      std::optional<Member> member;
      for (std::size_t passed = 0; passed <= place.member; ++passed) member = zip.next();
      if (!member || member->size < place.offset + place.bytes)
        throw FormatError("the file changed while it was being read");
      zip.skip(place.offset);
      zip.read(bytes);
    } else {
      ParallelRead reading(Device::cpu());
      add(place, bytes.data(), reading);
      reading.run();
    }
    if (place.big_endian) swap_byte_order(bytes, out.dtype);
    move(view_of(bytes, out.dtype, out.shape, place.fortran_order), out, {.codec = Codec::raw()});
  }

  std::filesystem::path path_;
  std::optional<InputFile> pack_;
  bool is_zip_ = false;
  std::vector<Source> sources_;
  std::vector<TensorInfo> tensors_;
  std::vector<Place> places_;
};

TensorFile::TensorFile(const std::filesystem::path& path)
    : state_(within(path, [&] { return std::make_shared<const State>(path); })) {}

const std::vector<TensorInfo>& TensorFile::tensors() const { return state_->tensors(); }

std::size_t TensorFile::find(std::string_view name) const {
  const auto found = std::ranges::find(tensors(), name, &TensorInfo::name);
  if (found == tensors().end())
    throw Error(state_->path().string() + " has no tensor " + in_quotes(name));
  const auto other = std::ranges::find(found + 1, tensors().end(), name, &TensorInfo::name);
  if (other != tensors().end()) {
    throw Error("both " + in_quotes(found->member) + " and " + in_quotes(other->member) +
                " have a tensor " + in_quotes(name));
  }
  return found - tensors().begin();
}

void TensorFile::read(std::span<const std::size_t> indices, std::span<const TensorView> outs,
                      Stream stream) const {
  if (indices.size() != outs.size()) {
    throw Error(std::to_string(indices.size()) + " tensors were asked for, with " +
                std::to_string(outs.size()) + " outputs");
  }
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= tensors().size())
      throw Error("there is no tensor " + std::to_string(indices[i]));
    const TensorInfo& info = tensors()[indices[i]];
    const TensorView& out = outs[i];
    const bool is_empty = size_of(info.dtype, info.shape) == 0;
    if (out.dtype != info.dtype || out.shape != info.shape || out.device != outs[0].device ||
        (!is_empty && (out.data == nullptr || !has_dense_strides(out)))) {
      throw Error("the tensor " + in_quotes(info.name) + " needs a dense output of " +
                  describe(info.dtype, info.shape) + " on " + name_of(outs[0].device));
    }
  }
  if (indices.empty()) return;
  const gpu::Scope scope(outs[0].device);
  if (outs[0].device.is_cuda()) gpu::synchronize(stream);
  within(state_->path(), [&] { state_->read(indices, outs); });
}

std::vector<std::byte> TensorFile::read(std::size_t index) const {
  if (index >= tensors().size()) throw Error("there is no tensor " + std::to_string(index));
  const TensorInfo& info = tensors()[index];
  std::vector<std::byte> bytes(size_of(info.dtype, info.shape));
  read(index, {bytes.data(), info.dtype, info.shape});
  return bytes;
}

}  // namespace widelane
