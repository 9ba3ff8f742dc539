#include "codec/video/software_module.hpp"

#include <cstdlib>
#include <filesystem>

#include "core/shared_library.hpp"

namespace widelane::video {
namespace {

namespace fs = std::filesystem;

// Looks for the module beside this library, and where CMake or a wheel installs it relative to the
// command.
fs::path find_module() {
  if (const char* named = std::getenv("WIDELANE_FFMPEG"); named != nullptr && *named != '\0') {
    return named;
  }
  const fs::path here = folder_of_this_code();
  const fs::path prefix = here.parent_path();
  std::vector<fs::path> folders{here, prefix / WIDELANE_LIBRARY_FOLDER, prefix / "lib",
                                prefix / "widelane"};
  std::error_code ignored;
  for (fs::directory_iterator entry(prefix / "lib", ignored), end; entry != end;
       entry.increment(ignored)) {
    if (!entry->path().filename().string().starts_with("python3")) continue;
    folders.push_back(entry->path() / "site-packages/widelane");
    folders.push_back(entry->path() / "dist-packages/widelane");
  }
  constexpr const char* kName = "libwidelane_ffmpeg.so";
  for (const fs::path& folder : folders) {
    if (fs::exists(folder / kName, ignored)) return folder / kName;
  }
  return kName;
}

}  // namespace

const ffmpeg::Calls& calls() {
  static const ffmpeg::Calls& found = *[] {
    const SharedLibrary module(find_module());
    const ffmpeg::Calls* (*entry)() = nullptr;
    if (module.find(ffmpeg::kEntry, entry)) return entry();
    throw Unavailable(
        "the software video back end cannot be loaded (" + module.failure() +
        "). It needs FFmpeg and x265, which are under the GPL, so release wheels leave it out. "
        "Install FFmpeg's libraries (apt install libavcodec-dev), and then build Widelane from "
        "source, with its component video");
  }();
  return found;
}

ffmpeg::Picture picture_of(const Planes& planes) {
  const auto plane = [&](u32 i) { return reinterpret_cast<u8*>(planes.data[i]); };
  return {{plane(0), plane(1), plane(2)},
          static_cast<int>(planes.pitch),
          static_cast<int>(planes.format.width),
          static_cast<int>(planes.format.height),
          static_cast<int>(planes.format.depth)};
}

}  // namespace widelane::video
