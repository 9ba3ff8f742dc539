// The workspace starts with the table of jobs. Then each tensor has its scratch, followed by a
// dense copy of it if the codec cannot work on it in place.
#include "widelane/batch.hpp"

#include <optional>
#include <string>
#include <vector>

#include "codec/job.hpp"
#include "core/gpu.hpp"
#include "core/strided.hpp"

namespace widelane {
namespace {

constexpr u64 kMaxChunksInACall = u64{1} << 30;

bool is_aligned(const void* pointer, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(pointer) % alignment == 0;
}

class Batch {
 public:
  Batch(std::span<const TensorView> tensors, const Codec& codec) {
    if (!codec.runs_in_graph()) {
      const std::string name = "codec '" + for_lone_tensors(codec).spec() + "' ";
      if (codec.is_auto()) throw Error(name + "needs a link to choose by; name raw or lossless");
      if (codec.is_host_driven()) {
        throw Error(name + "is driven from the host, which waits for it; use encode and decode");
      }
      throw Error(name + "cannot be queued on a stream");
    }
    if (tensors.empty()) return;
    device_ = tensors[0].device;
    if (device_.is_cuda() && tensors.size() > 1) bytes_ = tensors.size() * sizeof(Job);
    u64 chunks = 0;
    members_.reserve(tensors.size());
    for (const TensorView& tensor : tensors) {
      validate_source(tensor);
      if (tensor.device != device_) {
        throw Error("the tensors of one call must share a device; got " + name_of(device_) +
                    " and " + name_of(tensor.device));
      }
      FrameInfo info = frame_info(codec, tensor.dtype, tensor.shape);
      Member member{Layout::of(info), as_coded(tensor, info.codec)};
      info.version = 1;
      if (coder_of(info) != member.layout.coder) member.version_1 = Layout::of(info);
      member.scratch = bytes_;
      if (device_.is_cuda()) bytes_ += scratch_bytes(member.layout, member.layout.chunks);
      member.in_place = is_dense(member.view);
      member.dense = bytes_;
      if (!member.in_place) bytes_ += pad16(member.layout.tensor_bytes);
      chunks += member.layout.chunks;
      members_.push_back(std::move(member));
    }
    if (chunks > kMaxChunksInACall) throw Error("one call codes at most 2^30 chunks");
  }

  [[nodiscard]] std::size_t bytes() const { return bytes_; }

  // `results` has a size or a status for each tensor. No work starts until every argument is
  // checked.
  template <class Bytes, class Result>
  void run(std::span<const Bytes> frames, Result* results, std::span<std::byte> workspace,
           Stream stream) const {
    constexpr bool kEncode = std::is_same_v<Result, std::int64_t>;
    check_buffers(frames.size(), results, sizeof(Result), workspace);
    if (members_.empty()) return;
    std::vector<Job> jobs;
    std::vector<Job> version_1_jobs;
    jobs.reserve(members_.size());
    for (std::size_t i = 0; i < members_.size(); ++i) {
      const Member& member = members_[i];
      check_frame(i, frames[i], kEncode ? member.layout.max_frame_bytes() : 0);
      Job job = Job::whole(member.layout,
                           member.in_place ? member.view.data : workspace.data() + member.dense,
                           frames[i].data(), frames[i].size());
      job.scratch = workspace.data() + member.scratch;
      if constexpr (kEncode) {
        job.end = results + i;
      } else {
        validate_target(member.view);
        job.status = results + i;
        if (member.version_1) {
          Job& older = version_1_jobs.emplace_back(
              Job::whole(*member.version_1, job.tensor, frames[i].data(), frames[i].size()));
          older.status = job.status;
          older.is_one_version = job.is_one_version = true;
        }
      }
      jobs.push_back(job);
    }
    const gpu::Scope scope(device_);
    for (const Member& member : members_) {
      if (kEncode && !member.in_place) gather(member.view, &workspace[member.dense], stream);
    }
    const Direction direction = kEncode ? Direction::kEncode : Direction::kDecode;
    for (const std::span<Job> some : {std::span(jobs), std::span(version_1_jobs)}) {
      if (some.empty()) continue;
      if (device_.is_cuda()) {
        run_on_gpu(some, direction, reinterpret_cast<Job*>(workspace.data()), stream);
      } else {
        run_on_cpu(some, direction);
      }
    }
    for (const Member& member : members_) {
      if (!kEncode && !member.in_place) scatter(&workspace[member.dense], member.view, stream);
    }
  }

 private:
  struct Member {
    Layout layout;
    TensorView view;
    /// Set if a stored frame of the tensor may have this other layout.
    std::optional<Layout> version_1{};
    bool in_place = true;
    std::size_t scratch = 0;
    std::size_t dense = 0;
  };

  void check_buffers(std::size_t frames, const void* results, std::size_t result_bytes,
                     std::span<std::byte> workspace) const {
    if (frames != members_.size()) {
      throw Error(std::to_string(members_.size()) + " tensors were given with " +
                  std::to_string(frames) + " frames");
    }
    if (frames > 0 && (results == nullptr || !is_aligned(results, result_bytes))) {
      throw Error("the array for sizes or statuses is null or misaligned");
    }
    if (workspace.size() < bytes_) {
      throw Error("the workspace has " + std::to_string(workspace.size()) + " bytes and needs " +
                  std::to_string(bytes_));
    }
    if (device_.is_cuda() && bytes_ > 0 && !is_aligned(workspace.data(), sizeof(Quad))) {
      throw Error("on a GPU the workspace must be aligned to 16 bytes");
    }
  }

  void check_frame(std::size_t i, std::span<const std::byte> frame, std::size_t least) const {
    if (frame.size() < least) {
      throw Error("frame " + std::to_string(i) + " has room for " + std::to_string(frame.size()) +
                  " bytes and needs " + std::to_string(least));
    }
    if (device_.is_cuda() && !is_aligned(frame.data(), sizeof(Quad))) {
      throw Error("on a GPU frames must be aligned to 16 bytes, and frame " + std::to_string(i) +
                  " is not");
    }
  }

  Device device_;
  std::vector<Member> members_;
  std::size_t bytes_ = 0;
};

}  // namespace

void check(Status status) {
  switch (status) {
    case Status::kOk:
      return;
    case Status::kWrongHeader:
      throw FormatError("the frame's header is damaged, or is for another codec, dtype or shape");
    case Status::kBadIndex:
      throw FormatError("the frame is truncated or its index is damaged: a chunk is out of place");
    case Status::kBadChecksum:
      throw FormatError("the frame is damaged: a chunk does not match its checksum");
    case Status::kBadChunk:
      throw FormatError("the frame is invalid: a chunk breaks the rules of its codec");
  }
  throw Error("unknown status " + std::to_string(static_cast<int>(status)) +
              "; clear the statuses before decoding");
}

std::size_t workspace_bytes(std::span<const TensorView> tensors, const Codec& codec) {
  return Batch(tensors, codec).bytes();
}

void encode_into(std::span<const TensorView> tensors, const Codec& codec,
                 std::span<const std::span<std::byte>> frames, std::int64_t* sizes,
                 std::span<std::byte> workspace, Stream stream) {
  Batch(tensors, codec).run(frames, sizes, workspace, stream);
}

void decode_into(std::span<const std::span<const std::byte>> frames, const Codec& codec,
                 std::span<const TensorView> tensors, Status* statuses,
                 std::span<std::byte> workspace, Stream stream) {
  Batch(tensors, codec).run(frames, statuses, workspace, stream);
}

std::size_t digest_bytes(std::size_t tensor_bytes) {
  return raw_chunks(tensor_bytes) * sizeof(IndexEntry);
}

void digest(const TensorView& dense_tensor, std::span<std::byte> out, Stream stream) {
  const std::size_t bytes = validate_source(dense_tensor);
  if (bytes > 0 && !has_dense_strides(dense_tensor)) {
    throw Error("digest takes only a dense tensor; make it contiguous first");
  }
  if (out.size() < digest_bytes(bytes)) {
    throw Error("the digest has room for " + std::to_string(out.size()) + " bytes and needs " +
                std::to_string(digest_bytes(bytes)));
  }
  const bool on_gpu = dense_tensor.device.is_cuda();
  if (on_gpu && !is_aligned(out.data(), sizeof(IndexEntry))) {
    throw Error("on a GPU the digest must be aligned to 16 bytes");
  }
  Job job{};
  job.layout = Layout::of({Codec::raw(), dense_tensor.dtype, dense_tensor.shape});
  // The raw coder only sums chunks that already lie in the tensor.
  job.tensor = job.chunks = static_cast<std::byte*>(dense_tensor.data);
  job.index = out.data();
  job.begin = job.layout.index_end();
  job.count = job.layout.chunks;
  const gpu::Scope scope(dense_tensor.device);
  if (on_gpu) {
    run_on_gpu(job, Direction::kEncode, stream);
  } else {
    run_on_cpu({&job, 1}, Direction::kEncode);
  }
}

}  // namespace widelane
