#include "codec/job.hpp"

#include "core/strided.hpp"

namespace widelane {

Job Job::whole(const Layout& layout, void* tensor, const std::byte* frame, u64 frame_bytes) {
  Job job{};
  job.layout = layout;
  job.tensor = static_cast<std::byte*>(tensor);
  job.header = const_cast<std::byte*>(frame);  // Decoding never writes to the frame.
  job.begin = layout.index_end();
  job.limit = frame_bytes;
  job.count = layout.chunks;
  if (job.limit >= job.begin) {
    job.index = job.header + layout.header.bytes;
    job.chunks = job.header + job.begin;
  }
  return job;
}

TensorView as_coded(const TensorView& view, const Codec& codec) {
  return codec.channel_axis < 0 ? view : with_axis_last(view, codec.channel_axis);
}

}  // namespace widelane
