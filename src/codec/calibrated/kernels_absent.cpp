#include "codec/calibrated/kernels.hpp"
#include "codec/calibrated/products.hpp"
#include "core/gpu_absent.hpp"

namespace widelane::calibrated {

using gpu::refuse;

void multiply_on_gpu(const Product&, Stream) { refuse(); }
void queue_rope(Sections, Direction, Stream) { refuse(); }
void queue_features(Sections, Direction, Stream) { refuse(); }
void queue_quantising(Sections, Stream) { refuse(); }
void queue_encoding(Sections, u32*, Stream) { refuse(); }
void queue_packing(Sections, const u32*, const Packed&, Stream) { refuse(); }
void queue_decoding(Sections, const Packed&, Status*, Stream) { refuse(); }
void queue_exact(const Section&, const u32*, u32, std::byte*, Direction, Stream) { refuse(); }

}  // namespace widelane::calibrated
