#include "codec/job.hpp"

namespace widelane {

void run_on_gpu(std::span<Job>, Direction, Job*, Stream) {
  throw Error("this Widelane was built without CUDA");
}

}  // namespace widelane
