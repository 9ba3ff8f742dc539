#include "outputs.hpp"

#include <algorithm>
#include <string_view>
#include <system_error>
#include <vector>

#include "files/input_file.hpp"
#include "files/output_file.hpp"
#include "files/overwrite.hpp"

namespace widelane::cli {
namespace {

namespace fs = std::filesystem;

std::string start_of(const fs::path& path) {
  constexpr std::uint64_t kMostBytes = 64 << 10;
  const files::InputFile file(path);
  return file.read(0, std::min(file.size(), kMostBytes));
}

bool mentions(const fs::path& path, std::string_view text) {
  return start_of(path).find(text) != std::string::npos;
}

/// Whether writing to `path` would replace a file. Pipes and open descriptors are written in place.
bool is_stored_file(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent) && !files::open_descriptor_named(path);
}

void check_kind(const fs::path& path, const std::string& kind,
                const std::function<bool(const fs::path&)>& is_of_kind) {
  if (!is_stored_file(path)) return;
  const files::OverwriteRule rule{
      .kind = kind, .is_of_kind = is_of_kind, .remedy = "remove it, or choose another name"};
  rule.check(path);
}

}  // namespace

std::string plot_path(const Arguments& arguments) {
  std::string plot = arguments.text("--plot");
  const fs::path model = arguments.text("--model");
  const std::vector<fs::path> inputs{model, model / "config.json", arguments.text("--machine"),
                                     arguments.text("TRACE")};
  files::refuse_to_overwrite(inputs, plot);
  check_kind(plot, "an SVG picture", [](const fs::path& path) {
    return path.extension() == ".svg" || start_of(path).starts_with("<svg");
  });
  return plot;
}

void check_machine_file(const fs::path& path) {
  check_kind(path, "a machine file",
             [](const fs::path& file) { return mentions(file, "\"widelane_machine\""); });
}

void check_page(const fs::path& path) {
  check_kind(path, "an HTML page", [](const fs::path& file) {
    return file.extension() == ".html" || start_of(file).starts_with("<!doctype html>");
  });
}

void check_report_page(const fs::path& path) {
  // python/widelane/_report/page.py starts every page with this heading.
  check_kind(path, "a hardware report", [](const fs::path& file) {
    return start_of(file).starts_with("## Widelane hardware report\n");
  });
  refuse_link(path);
}

void check_profile(const fs::path& path, const fs::path& model) {
  // A profile is written under another name and then renamed, so a hard link does no harm.
  if (fs::is_symlink(path)) refuse_link(path);
  // An earlier profile may be kept beside its model.
  if (!is_stored_file(path) || mentions(path, "\"widelane-profile\"")) return;
  std::error_code not_a_folder;
  const std::vector<fs::path> inputs(fs::directory_iterator(model, not_a_folder), {});
  files::refuse_to_overwrite(inputs, path);
}

void refuse_link(const fs::path& path) {
  if (is_stored_file(path) && (fs::is_symlink(path) || fs::hard_link_count(path) > 1)) {
    throw UsageError(
        "the output " + path.string() +
        " is a link to a file that others may share; remove it, or choose another name");
  }
}

}  // namespace widelane::cli
