// A Scope refuses every device in a build without CUDA, so these are never reached.
#include "codec/calibrated/kernels.hpp"

namespace widelane::calibrated {
namespace {

[[noreturn]] void refuse() { throw Error("this Widelane was built without CUDA"); }

}  // namespace

void queue_encoding(const Section&, u32*, const Packed&, Stream) { refuse(); }
void queue_decoding(const Section&, const Packed&, Status*, Stream) { refuse(); }
void queue_exact(const Section&, const u32*, u32, std::byte*, Direction, Stream) { refuse(); }

}  // namespace widelane::calibrated
