// Compresses a tensor, reads the frame as a receiver would, and restores every bit.
#include <widelane/widelane.hpp>

#include <cmath>
#include <cstddef>
#include <exception>
#include <iostream>
#include <vector>

namespace wl = widelane;

int main() try {
  const wl::Shape shape{512, 64};
  std::vector<float> values(shape[0] * shape[1]);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));

  // For a tensor on a GPU, add wl::Device::cuda(0) to the view: the frame crosses PCIe coded.
  const wl::TensorView tensor{values.data(), wl::DType::kFloat32, shape};
  const wl::Frame sent = wl::encode(tensor, wl::Codec::parse("lossless"), wl::Device::cpu());

  const wl::Frame received = wl::Frame::view({sent.data(), sent.size()});
  std::vector<float> restored(values.size());
  wl::decode(received, {restored.data(), received.info().dtype, received.info().shape});

  std::cout << "ratio " << sent.ratio() << (restored == values ? ", exact\n" : ", damaged\n");
  return restored == values ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
