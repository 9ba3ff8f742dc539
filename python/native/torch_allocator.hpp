#pragma once

namespace widelane::python {

/// Takes staging from torch's caching allocator from now on. Torch must have initialised CUDA.
/// Returns false, and changes nothing, if its library is not loaded or lacks the calls.
bool use_torch_allocator();

}  // namespace widelane::python
