#include <ostream>

#include "command.hpp"
#include "core/units.hpp"
#include "files/packing.hpp"
#include "report.hpp"
#include "signals.hpp"
#include "terminal.hpp"

namespace widelane::cli {
namespace {

void run(const Arguments& arguments) {
  apply_threads(arguments);
  const std::string output = arguments.text("OUT");
  std::ostream& out = report_stream(output);
  unwind_on_signals();
  const files::Report report =
      files::unpack(arguments.text("IN"), output, {.force = arguments.has("--force")},
                    ProgressLine("unpacking").callback());

  if (arguments.has("--json")) return print_json(out, report, {.tensors = false, .verified = true});
  out << printable(output) << ": " << report.container << ", "
      << format_bytes(report.original_bytes);
  if (report.codec && report.codec->is_lossy()) out << ", after the lossy " << report.codec->spec();
  out << '\n';
}

}  // namespace

Command unpack_command() {
  return {
      .name = "unpack",
      .summary = "Restore what a pack was made from",
      .examples = {"widelane unpack kv.wl kv.safetensors", "widelane unpack model.wl model/"},
      .parameters = {{"IN", "A pack"},
                     {"OUT", "The file to write; for shards or a model's folder, the folder"},
                     {"--force", "Replace files even if they are read-only, or of another kind"},
                     threads_parameter()},
      .run = run};
}

}  // namespace widelane::cli
