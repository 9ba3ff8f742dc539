#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "files/detect.hpp"
#include "files/fields.hpp"
#include "files/model_folder.hpp"
#include "files/output_file.hpp"
#include "files/output_folder.hpp"
#include "files/pack_reader.hpp"
#include "files/packing.hpp"
#include "files/shard_index.hpp"
#include "files/zip_writer.hpp"
#include "format/errors.hpp"

namespace widelane::files {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> member_names(const fs::path& pack) {
  PackReader reader(pack);
  std::vector<std::string> names;
  while (std::optional<Member> member = reader.next()) names.push_back(std::move(member->name));
  return names;
}

/// Whether the file has exactly the bytes of the pack's member of this name.
bool holds_member(const fs::path& path, const fs::path& pack, const std::string& name) {
  PackReader reader(pack);
  std::optional<Member> member = reader.next();
  while (member && member->name != name) member = reader.next();
  const InputFile file(path);
  if (!member || member->size != file.size()) return false;
  bool is_same = true;
  std::uint64_t offset = 0;
  reader.copy(member->size, [&](std::span<const std::byte> block) {
    is_same = is_same && std::ranges::equal(block, bytes_of(file.read(offset, block.size())));
    offset += block.size();
  });
  return is_same;
}

/// Restores one pack. Nothing is committed before the reader has seen the pack's end.
class Unpacker {
 public:
  Unpacker(const fs::path& input, bool force, const Progress& progress)
      : input_(input),
        reader_(input),
        permissions_(reader_.paths()),
        force_(force),
        report_{.kind = "pack",
                .container = name_of(container()),
                .codec = reader_.codec(),
                .packed_bytes = reader_.size()} {
    reader_.report_to(progress);
  }

  Report write_to(const fs::path& output) {
    refuse_to_overwrite(reader_.paths(), output);
    if (restores_folder(output)) {
      write_folder(output);
    } else if (container() == Container::kNpz) {
      write_npz(output);
    } else {
      write_file(output);
    }
    return std::move(report_);
  }

 private:
  [[nodiscard]] Container container() const { return reader_.origin().container; }

  /// A folder's only safetensors file is written alone if `output` is clearly a file.
  [[nodiscard]] bool restores_folder(const fs::path& output) const {
    if (container() == Container::kShards) return true;
    if (container() != Container::kSafetensors && container() != Container::kFolder) return false;
    if (PackReader(input_).next().value_or(Member{}).name.empty()) return false;
    if (container() == Container::kFolder &&
        std::ranges::count_if(member_names(input_), names_safetensors) != 1) {
      return true;
    }
    if (fs::exists(output)) return fs::is_directory(output);
    return output.extension() != ".safetensors";
  }

  [[nodiscard]] OverwriteRule rule_for(std::string kind,
                                       std::function<bool(const fs::path&)> is_of_kind) const {
    // A lossy pack never replaces a read-only file, which may be the original that it was made
    // from.
    return {.kind = std::move(kind),
            .is_of_kind = std::move(is_of_kind),
            .force = force_,
            .allow_read_only = permissions_.is_read_only() && !reader_.codec().is_lossy()};
  }

  [[nodiscard]] OverwriteRule rule_for_member(std::size_t index, const std::string& name) const {
    if (container() == Container::kNpy) return rule_for("an npy file", is_npy);
    const bool in_folder = container() == Container::kFolder;
    if ((container() == Container::kShards && index == 0) || (in_folder && names_shard_index(name)))
      return rule_for("a shard index", is_shard_index);
    if (in_folder && !names_safetensors(name)) {
      // A config or a tokenizer that differs may have been edited since it was packed.
      return rule_for("the same as the pack's", [this, name](const fs::path& file) {
        return holds_member(file, input_, name);
      });
    }
    return rule_for("a safetensors file", is_safetensors);
  }

  void copy_member(const Member& member, OutputFile& output) {
    reader_.copy(member.size, [&](std::span<const std::byte> block) { output.write(block); });
    report_.members.push_back({member.name});
    report_.original_bytes += member.size;
  }

  void write_file(const fs::path& path) {
    OutputFile output(path, rule_for_member(0, ".safetensors"), permissions_);
    while (const std::optional<Member> member = reader_.next()) {
      if (container() != Container::kFolder || names_safetensors(member->name))
        copy_member(*member, output);
    }
    output.commit();
  }

  void write_npz(const fs::path& path) {
    const std::vector<std::string> names = member_names(input_);
    const auto is_of_kind = [&](const fs::path& file) {
      return is_npz(file, {names.begin(), names.end()});
    };
    OutputFile output(path, rule_for("an npz file", is_of_kind), permissions_);
    ZipWriter zip(output);
    while (const std::optional<Member> member = reader_.next()) {
      zip.add(*member, reader_);
      report_.members.push_back({member->name});
    }
    zip.finish();
    output.commit();
    report_.original_bytes = output.size();
  }

  void write_folder(const fs::path& path) {
    // The names are read in advance, so that a refusal comes before any work.
    const std::vector<std::string> names = member_names(input_);
    std::vector<OutputFolder::Entry> entries;
    for (const std::string& name : names) {
      if (container() != Container::kFolder) require_plain_name(name);
      refuse_to_overwrite(reader_.paths(), path / name);
      entries.push_back({name, rule_for_member(entries.size(), name)});
    }
    OutputFolder folder(path, std::move(entries), permissions_);
    for (std::size_t index = 0; const std::optional<Member> member = reader_.next(); ++index) {
      if (index == names.size() || member->name != names[index]) {
        throw FormatError("the file changed while it was being read");
      }
      Permissions permissions = permissions_;
      permissions.restrict_to_file(path / member->name);
      OutputFile output(folder.staged(member->name), rule_for_member(index, member->name),
                        permissions);
      copy_member(*member, output);
      output.commit();
    }
    folder.commit();
  }

  fs::path input_;
  PackReader reader_;
  Permissions permissions_;
  bool force_;
  Report report_;
};

}  // namespace

Report unpack(const fs::path& input, const fs::path& output, const UnpackOptions& options,
              const Progress& progress) {
  return within(input, [&] {
    if (!is_pack(input))
      throw FormatError("this is not a pack; 'widelane inspect' says what it is");
    return Unpacker(input, options.force, progress).write_to(output);
  });
}

}  // namespace widelane::files
