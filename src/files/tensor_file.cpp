#include "files/tensor_file.hpp"

#include <cstring>
#include <tuple>
#include <utility>

#include "files/detect.hpp"
#include "files/layout.hpp"
#include "files/piece.hpp"
#include "format/errors.hpp"

namespace widelane::files {
namespace {

std::vector<std::byte> to_row_major(std::span<std::byte> fortran, const TensorInfo& tensor) {
  const Shape& shape = tensor.shape;
  const Shape strides = view_of(fortran, tensor.dtype, shape, true).strides;
  const std::size_t width = size_of(tensor.dtype);
  std::vector<std::byte> dense(fortran.size());
  Shape index(shape.size());
  std::int64_t from = 0;
  for (std::size_t to = 0; to < dense.size(); to += width) {
    std::memcpy(&dense[to], &fortran[from * width], width);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
  return dense;
}

}  // namespace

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
  if (place.fortran_order) return to_row_major(values, tensor);
  return values;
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
