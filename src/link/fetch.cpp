// The staging memory holds a table of the jobs, and then the frames.
#include "link/fetch.hpp"

#include <map>

#include "codec/job.hpp"
#include "core/gpu.hpp"
#include "link/segments.hpp"

namespace widelane {

Fetch::Fetch(std::vector<Frame> frames) : staging_bytes_(frames.size() * sizeof(Job)) {
  std::map<const std::byte*, std::size_t> places;
  for (Frame& frame : frames) {
    const FrameInfo& info = frame.info();
    const Codec& first = members_.empty() ? info.codec : members_.front().frame.info().codec;
    if (frame.device().is_cuda() || !info.codec.runs_in_graph() || info.codec != first ||
        info.codec.channel_axis != -1) {
      throw Error("a fetch takes host frames of one codec, which decode_into() can run");
    }
    tensor_bytes_ += size_of(info.dtype, info.shape);
    const u64 aligned = ceil_div<u64>(staging_bytes_, kCopyAlignment) * kCopyAlignment;
    const auto [place, is_new] = places.emplace(frame.data(), aligned);
    if (is_new) staging_bytes_ = aligned + frame.size();
    members_.push_back({std::move(frame), place->second, !is_new});
  }
}

void Fetch::stage(std::byte* staging, Device device, Stream stream) const {
  const gpu::Scope scope(device);
  for (const auto& [frame, staged_at, is_repeat] : members_) {
    if (!is_repeat) gpu::copy(staging + staged_at, frame.data(), frame.size(), stream);
  }
}

void Fetch::decode(std::byte* staging, std::byte* tensors, Status* status, Device device,
                   Stream stream) const {
  std::vector<Job> jobs;
  jobs.reserve(members_.size());
  for (const Member& member : members_) {
    const Frame& frame = member.frame;
    const std::byte* bytes = device.is_cuda() ? staging + member.staged_at : frame.data();
    Job& job =
        jobs.emplace_back(Job::whole(Layout::of(frame.info()), tensors, bytes, frame.size()));
    job.status = status;
    tensors += job.layout.tensor_bytes;
  }
  const gpu::Scope scope(device);
  device.is_cuda() ? run_on_gpu(jobs, Direction::kDecode, reinterpret_cast<Job*>(staging), stream)
                   : run_on_cpu(jobs, Direction::kDecode);
}

}  // namespace widelane
