#include "codec/calibrated/kernels.hpp"
#include "codec/calibrated/products.hpp"
#include "core/gpu_absent.hpp"

namespace widelane::calibrated {

using gpu::refuse;

void multiply_on_gpu(const Product&, Stream) { refuse(); }
void queue_rope(const Section&, Direction, Stream) { refuse(); }
void queue_features(const Section&, Direction, Stream) { refuse(); }
void queue_quantising(const Section&, Stream) { refuse(); }
void queue_encoding(const Section&, const Slots&, Stream) { refuse(); }
void queue_packing(const Section&, const Slots&, const Packed&, Stream) { refuse(); }
void queue_decoding(const Section&, const Packed&, Status*, Stream) { refuse(); }
void queue_exact(const Section&, const u32*, u32, std::byte*, Direction, Stream) { refuse(); }

}  // namespace widelane::calibrated
