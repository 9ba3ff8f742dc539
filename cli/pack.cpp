#include <iostream>

#include "command.hpp"
#include "files/packing.hpp"
#include "format/header.hpp"
#include "report.hpp"
#include "signals.hpp"
#include "terminal.hpp"

namespace widelane::cli {
namespace {

files::PackOptions options_of(const Arguments& arguments) {
  constexpr int kRank = kMaxRank;
  const int axis = arguments.integer("--channel-axis", -kRank, kRank - 1).value_or(-1);
  return as_usage([&] {
    files::PackOptions options{
        .codec = for_lone_tensors(Codec::parse(arguments.text("--codec", "lossless"), axis)),
        .force = arguments.has("--force")};
    if (arguments.has("--dtype")) options.opaque_dtype = parse_dtype(arguments.text("--dtype"));
    return options;
  });
}

void print_exact_tensors(std::ostream& out, const files::Report& report) {
  constexpr std::size_t kMostListed = 20;
  std::size_t count = 0;
  for_each_row(report, [&](const Row& row) {
    if (!row.exact || ++count > kMostListed) return;
    out << "  kept exact: " << printable(row.tensor.name + " (" + row.tensor.type_name() + ")")
        << '\n';
  });
  if (count > kMostListed) {
    out << "  and " << count - kMostListed << " more; 'widelane inspect' lists them\n";
  }
}

void run(const Arguments& arguments) {
  const files::PackOptions options = options_of(arguments);
  apply_threads(arguments);
  const std::string output = arguments.text("OUT");
  std::ostream& out = report_stream(output);
  unwind_on_signals();
  const files::Report report =
      files::pack(arguments.text("IN"), output, options, ProgressLine("packing").callback());

  for (const std::string& warning : report.warnings) {
    std::cerr << "widelane: warning: " << printable(warning) << '\n';
  }
  if (arguments.has("--json")) return print_json(out, report, {});
  out << printable(output) << ": " << count_of(tensor_count(report), "tensor") << ", "
      << sizes_of(report) << '\n';
  if (options.codec.is_lossy()) print_exact_tensors(out, report);
}

}  // namespace

Command pack_command() {
  return {
      .name = "pack",
      .summary = "Compress a safetensors, npy or npz file, or a model's folder",
      .examples = {"widelane pack kv.safetensors kv.wl",
                   "widelane pack features.npy features.wl --codec fixed:4 --channel-axis 1",
                   "widelane pack scans.npz scans.wl --codec bounded:0.5",
                   "widelane pack photos.npy photos.wl --codec video:22",
                   "widelane pack model/ model.wl"},
      .parameters = {{"IN", "A tensor file, a shard index, or a model's folder"},
                     {"OUT", "The pack to write"},
                     {"--codec",
                      "lossless (default), raw, fixed:2 to fixed:8, bounded:ERR or video:QP",
                      "SPEC"},
                     {"--channel-axis", "The axis of channels: 1 for NCHW (default: last)", "N"},
                     {"--dtype", "What opaque npy arrays hold, such as bfloat16 for V2", "TYPE"},
                     {"--force", "Replace OUT even if it is read-only, or is not a pack"},
                     threads_parameter()},
      .run = run};
}

}  // namespace widelane::cli
