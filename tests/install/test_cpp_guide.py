"""The code in docs/cpp.md builds against an installed tree, and does what the page says."""

import re

from manual import PAGES, blocks

# It follows the page's blocks in one source file, so that one compilation covers them all.
DRIVER = r"""
#undef main

#include <algorithm>
#include <cmath>
#include <stdexcept>

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(claim);
}

void check_on(wl::Device device) {
  std::vector<float> values(512 * 64), zeros(values.size()), found(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
  const auto memory = wl::allocate_buffer(values.size() * sizeof(float), device);
  const wl::TensorView tensor{memory.get(), wl::DType::kFloat32, {512, 64}, device};
  const auto write = [&](std::vector<float>& host) {
    wl::move({host.data(), tensor.dtype, tensor.shape}, tensor);
  };
  const auto read = [&] {
    wl::move(tensor, {found.data(), tensor.dtype, tensor.shape});
    return found;
  };

  write(values);
  const wl::Transfer offloaded = offload(tensor, {});
  write(zeros);
  const wl::Transfer back = bring_back(offloaded, tensor, {});
  require(read() == values, "bring_back() restores the tensor");
  back.wait();

  const wl::Frame frame = offloaded.frame();
  std::vector<std::byte> bytes(frame.data(), frame.data() + frame.size());
  write(zeros);
  require(restore(bytes, tensor) && read() == values, "restore() takes a sound frame");
  require(!restore(std::span(bytes).first(bytes.size() - 1), tensor), "truncation is noticed");
  bytes.back() ^= std::byte{1};
  require(!restore(bytes, tensor), "corruption is noticed");
  require(std::ranges::any_of(read(), [](float x) { return std::isnan(x); }), "it leaves NaN");
  std::cout << "checked on " << wl::name_of(device) << '\n';
}

int main() {
  require(page_main() == 0, "the round trip is exact");
  check_on(wl::Device::cpu());
  if (wl::gpu_count() > 0) check_on(wl::Device::cuda());
}
"""


def test_the_guides_code_builds_and_runs(run, cmake, build, tmp_path):
    run(cmake, "--install", build, "--prefix", tmp_path / "prefix")
    (project,) = blocks("cpp", "cmake")
    (tmp_path / "CMakeLists.txt").write_text(project)
    source = "\n".join(["#define main page_main", *blocks("cpp", "cpp"), DRIVER])
    (tmp_path / "main.cpp").write_text(source)

    prefix = f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"
    run(cmake, "-S", ".", "-B", "out", prefix, "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror")
    run(cmake, "--build", "out")
    ratio, on_the_cpu, *_ = run(tmp_path / "out/app").splitlines()
    assert float(ratio.removeprefix("compression ratio ")) > 1
    assert on_the_cpu == "checked on cpu"


def test_the_guide_lists_every_header(checkout):
    listed = re.findall(r"^\| `(\w+\.hpp)`", PAGES["cpp"], re.MULTILINE)
    headers = [path.name for path in (checkout / "include/widelane").iterdir()]
    assert sorted([*listed, "widelane.hpp"]) == sorted(headers)
