#include <utility>

#include "files/detect.hpp"
#include "files/fields.hpp"
#include "files/pack_reader.hpp"
#include "files/packing.hpp"
#include "files/piece.hpp"
#include "format/clips.hpp"
#include "format/errors.hpp"
#include "widelane/link.hpp"

namespace widelane::files {
namespace {

Report inspect_frame(const std::filesystem::path& path, bool verify) {
  const InputFile file(path);
  const std::string bytes = file.read(0, file.size());
  const Frame frame = Frame::view(bytes_of(bytes));
  const FrameInfo& info = frame.info();
  const TensorEntry tensor{.name = "tensor",
                           .shape = info.shape,
                           .bytes = size_of(info.dtype, info.shape),
                           .dtype = info.dtype};
  if (verify) {
    std::vector<std::byte> values(tensor.bytes);
    decode(frame, view_of(values, info.dtype, info.shape, false));
  }
  const TensorCost cost{.packed_bytes = frame.size(), .lossy = info.codec.is_lossy()};
  return {.kind = "frame",
          .container = "tensor",
          .codec = info.codec,
          .original_bytes = tensor.bytes,
          .packed_bytes = frame.size(),
          .members = {{.tensors = {tensor}, .costs = {cost}}},
          .video_encoder = encoders_named_in(frame)};
}

Report inspect_archive(Archive& archive, bool verify) {
  const Origin& origin = archive.origin();
  Report report{.kind = name_of(origin.container),
                .container = name_of(origin.container),
                .original_bytes = origin.bytes,
                .packed_bytes = origin.bytes};
  auto* const pack = dynamic_cast<PackReader*>(&archive);
  if (pack != nullptr) {
    report.kind = "pack";
    report.codec = pack->codec();
    report.packed_bytes = pack->size();
  }
  for (Scanner scanner(archive); scanner.next();) {
    const std::uint64_t rest = scanner.member().size - scanner.layout().header.size();
    within(scanner.place(), [&] {
      if (verify) {
        archive.copy(rest, [](std::span<const std::byte>) {});
      } else if (pack != nullptr) {
        pack->skip(rest);
      }
    });
    MemberReport member{scanner.member().name, std::move(scanner.layout().tensors)};
    if (pack != nullptr) {
      std::vector<Extent> extents;
      for (const ContentRecord& record : pack->records()) extents.push_back(extent_of(record.head));
      member.costs = costs_of(member.tensors, extents);
    }
    report.members.push_back(std::move(member));
  }
  if (pack != nullptr) report.video_encoder = pack->video_encoder();
  return report;
}

}  // namespace

Report inspect(const std::filesystem::path& path, bool verify, const Progress& progress) {
  return within(path, [&] {
    if (detect(path) == FileKind::kFrame) return inspect_frame(path, verify);
    const std::unique_ptr<Archive> archive = open_archive(path);
    archive->report_to(progress);
    return inspect_archive(*archive, verify);
  });
}

}  // namespace widelane::files
