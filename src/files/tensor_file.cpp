#include "files/tensor_file.hpp"

#include <tuple>
#include <utility>

#include "core/strided.hpp"
#include "files/detect.hpp"
#include "files/layout.hpp"
#include "files/piece.hpp"
#include "format/errors.hpp"

namespace widelane::files {

TensorFile::TensorFile(std::filesystem::path path) : path_(std::move(path)) {
  within(path_, [&] {
    const std::unique_ptr<Archive> archive = open_archive(path_);
    Scanner scanner(*archive);
    for (std::size_t member = 1; scanner.next(); ++member) {
      for (const TensorEntry& tensor : scanner.layout().tensors) {
        tensors_.push_back({tensor.name, tensor.dtype, tensor.coded_shape()});
        places_.push_back({member, tensor.offset, tensor.big_endian, tensor.fortran_order});
      }
    }
  });
}

std::vector<std::byte> TensorFile::read(std::size_t index) {
  if (index >= tensors_.size()) throw Error("there is no tensor " + std::to_string(index));
  const TensorInfo& tensor = tensors_[index];
  const Place& place = places_[index];
  std::vector<std::byte> values(size_of(tensor.dtype, tensor.shape));
  try {
    within(path_, [&] {
      seek(place);
      archive_->read(values);
    });
  } catch (...) {
    archive_.reset();  // Its position is no longer known.
    throw;
  }
  position_.offset += values.size();
  if (place.big_endian) swap_byte_order(values, tensor.dtype);
  if (!place.fortran_order) return values;
  std::vector<std::byte> dense(values.size());
  gather(view_of(values, tensor.dtype, tensor.shape, true), dense.data(), {});
  return dense;
}

// An archive only reads forwards, so going back means opening it again.
void TensorFile::seek(const Place& place) {
  if (!archive_ ||
      std::tie(place.member, place.offset) < std::tie(position_.member, position_.offset)) {
    archive_ = open_archive(path_);
    position_ = {};
  }
  while (position_.member < place.member) {
    if (!archive_->next()) throw FormatError("the file changed while it was being read");
    position_ = {.member = position_.member + 1};
  }
  archive_->skip(place.offset - position_.offset);
  position_.offset = place.offset;
}

}  // namespace widelane::files
