#include <algorithm>
#include <utility>

#include "files/detect.hpp"
#include "files/fields.hpp"
#include "files/model_folder.hpp"
#include "files/npy.hpp"
#include "files/pack_writer.hpp"
#include "files/packing.hpp"
#include "files/piece.hpp"
#include "format/errors.hpp"
#include "format/limits.hpp"

namespace widelane::files {
namespace {

/// Coding bytes of an unknown type with loss could turn them into anything.
void require_known_types(const Layout& layout) {
  for (const TensorEntry& tensor : layout.tensors) {
    if (!may_be_bfloat16(tensor)) continue;
    throw UsageError("tensor " + in_quotes(tensor.name) +
                     " has numpy's opaque type V2, and a lossy codec must know what it holds; "
                     "pass --dtype bfloat16 if that is it");
  }
}

/// `piece` is a buffer that is reused for all members, so that its pages fault in only once.
void pack_member(Archive& archive, const Member& member, const Layout& layout, PackWriter& writer,
                 std::vector<std::byte>& piece) {
  writer.begin_member(member, bytes_of(layout.header));
  std::uint64_t rest = member.size - layout.header.size();
  for (const TensorEntry& tensor : layout.tensors) {
    const std::size_t max_elements = kMaxPieceBytes / size_of(tensor.dtype);
    for_each_piece(tensor.coded_shape(), tensor.fortran_order, max_elements,
                   [&](const Shape& shape) {
                     piece.resize(size_of(tensor.dtype, shape));
                     archive.read(piece);
                     writer.add_piece(piece, shape, tensor);
                   });
    rest -= tensor.bytes;
  }
  archive.copy(rest, [&](std::span<const std::byte> block) { writer.add_bytes(block); });
}

void warn_of_idle_options(const PackOptions& options, Report& report) {
  const auto any_tensor = [&](const auto& matches) {
    return std::ranges::any_of(report.members, [&](const MemberReport& member) {
      return std::ranges::any_of(member.tensors, matches);
    });
  };
  const int axis = options.codec.channel_axis;
  if (axis != -1 && !any_tensor([&](const TensorEntry& t) { return has_axis(t.shape, axis); })) {
    report.warnings.push_back("no tensor has an axis " + std::to_string(axis) +
                              ", so --channel-axis had no effect");
  }
  const std::optional<DType> dtype = options.opaque_dtype;
  if (dtype && !any_tensor([&](const TensorEntry& t) { return t.dtype == dtype; })) {
    report.warnings.push_back("no array has the opaque type V" + std::to_string(size_of(*dtype)) +
                              ", so --dtype had no effect");
  }
}

/// Someone who packs a model's folder may go on to delete it.
void warn_of_files_left_out(const std::vector<std::string>& left_out, Report& report) {
  if (left_out.empty()) return;
  const std::size_t others = left_out.size() - 1;
  report.warnings.push_back("a pack holds only regular files with plain names, so it leaves out " +
                            in_quotes(left_out[0]) +
                            (others > 0 ? " and " + std::to_string(others) + " more" : ""));
}

Report pack_archive(Archive& archive, OutputFile& output, const CodecChoice& choice) {
  const Codec& codec = choice.requested();
  PackWriter writer(output, archive.origin(), choice);
  Report report{.kind = "pack",
                .container = name_of(archive.origin().container),
                .codec = codec,
                .original_bytes = archive.origin().bytes};
  std::vector<std::byte> piece;
  for (Scanner scanner(archive); scanner.next();) {
    Layout& layout = scanner.layout();
    if (codec.is_lossy()) require_known_types(layout);
    within(scanner.place(), [&] { pack_member(archive, scanner.member(), layout, writer, piece); });
    std::vector<TensorCost> costs = costs_of(layout.tensors, writer.end_member());
    report.members.push_back({scanner.member().name, std::move(layout.tensors), std::move(costs)});
  }
  writer.finish();
  output.commit();
  report.packed_bytes = output.size();
  return report;
}

}  // namespace

Report pack(const std::filesystem::path& input, const std::filesystem::path& output,
            const PackOptions& options, const Progress& progress) {
  Codec codec = options.codec;
  if (codec.is_auto()) {
    codec = Codec::lossless();
    codec.channel_axis = options.codec.channel_axis;
  }
  return within(input, [&] {
    if (is_pack(input)) {
      throw FormatError("this is a pack already; unpack it first to change its codec");
    }
    const std::unique_ptr<Archive> archive = open_archive(input, output);
    if (options.opaque_dtype) archive->declare_opaque(*options.opaque_dtype);
    archive->report_to(progress);
    refuse_to_overwrite(archive->paths(), output);
    const bool is_folder = std::filesystem::is_directory(input);
    Permissions permissions(archive->paths());
    FolderListing listing;
    if (is_folder) listing = list_model_folder(input, output);
    for (std::filesystem::path name : listing.files) {
      do {
        name = name.parent_path();
        permissions.restrict_to_folder(input / name);
      } while (!name.empty());
    }
    const OverwriteRule rule{.kind = "a pack",
                             .is_of_kind = is_pack,
                             .force = options.force,
                             .allow_read_only = permissions.is_read_only()};
    OutputFile file(output, rule, permissions);
    Report report = pack_archive(*archive, file, CodecChoice(codec, input));
    warn_of_idle_options(options, report);
    warn_of_files_left_out(listing.left_out, report);
    return report;
  });
}

}  // namespace widelane::files
