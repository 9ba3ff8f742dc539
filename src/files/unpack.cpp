#include "files/detect.hpp"
#include "files/output_file.hpp"
#include "files/output_folder.hpp"
#include "files/pack_reader.hpp"
#include "files/packing.hpp"
#include "files/zip_writer.hpp"
#include "format/errors.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

// Each of these commits only after the reader has seen the pack's end, and lists what it wrote.

void copy_member(PackReader& reader, const Member& member, OutputFile& output) {
  reader.copy(member.size, [&](std::span<const std::byte> block) { output.write(block); });
}

void unpack_file(PackReader& reader, const fs::path& path, Report& report) {
  OutputFile output(path);
  while (const std::optional<Member> member = reader.next()) {
    copy_member(reader, *member, output);
    report.members.push_back({member->name});
  }
  output.commit();
  report.original_bytes = output.size();
}

void unpack_npz(PackReader& reader, const fs::path& path, Report& report) {
  OutputFile output(path);
  ZipWriter zip(output);
  while (const std::optional<Member> member = reader.next()) {
    zip.add(*member, reader);
    report.members.push_back({member->name});
  }
  zip.finish();
  output.commit();
  report.original_bytes = output.size();
}

void unpack_shards(PackReader& reader, const fs::path& path, Report& report) {
  OutputFolder folder(path);
  while (const std::optional<Member> member = reader.next()) {
    refuse_to_overwrite(reader.paths(), path / member->name);
    OutputFile output(folder.stage(member->name));
    copy_member(reader, *member, output);
    output.commit();
    report.members.push_back({member->name});
    report.original_bytes += output.size();
  }
  folder.commit();
}

}  // namespace

Report unpack(const fs::path& input, const fs::path& output, const Progress& progress) {
  return within(input, [&] {
    if (detect(input) != FileKind::kPack) {
      throw FormatError("this is not a pack; 'widelane inspect' says what it is");
    }
    PackReader reader(input);
    reader.report_to(progress);
    refuse_to_overwrite(reader.paths(), output);
    const Container container = reader.origin().container;
    Report report{.kind = "pack",
                  .container = name_of(container),
                  .codec = reader.codec(),
                  .packed_bytes = reader.size()};
    if (container == Container::kShards) {
      unpack_shards(reader, output, report);
    } else if (container == Container::kNpz) {
      unpack_npz(reader, output, report);
    } else {
      unpack_file(reader, output, report);
    }
    return report;
  });
}

}  // namespace widelane::files
