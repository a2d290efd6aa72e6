#include "python/transfer/copy.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_set>

#include "device/backends.h"
#include "device/trace.h"
#include "plan/limits.h"
#include "python/base/errors.h"
#include "python/base/gil.h"
#include "python/base/scalars.h"
#include "python/base/tensor_object.h"
#include "python/transfer/out.h"

namespace mtc {
namespace {

std::vector<DeviceStream> gpus_involved(const LeafList& leaves, Device* current) {
  std::vector<DeviceStream> gpus;
  if (current != nullptr) {
    gpus.push_back(current_stream_of(*current));
  }
  for (const Leaf& leaf : leaves) {
    const auto holds_leaf = [&](const DeviceStream& gpu) {
      return gpu.device->id().index() == leaf.device;
    };
    if (leaf.origin == Origin::kDevice && std::ranges::none_of(gpus, holds_leaf)) {
      gpus.push_back(current_stream_of(cuda_device(leaf.device)));
    }
  }
  return gpus;
}

void refuse_capture(const DeviceStream& current) {
  if (current.device->is_capturing(current.stream)) {
    throw std::runtime_error("a copy cannot be part of a CUDA graph; start it before the capture");
  }
}

}  // namespace

void use_on(py::handle batch, const DeviceStream& consumer, bool tracked) {
  const Tree tree = outline_of(batch, py::frozenset(py::tuple()));
  for (const Node& node : tree.nodes()) {
    PyObject* object = node.object.ptr();
    if (node.kind != NodeKind::kObject || is_builtin_scalar(object)) {
      continue;
    }
    if (tracked && is_tensor_or_parameter(object) && has_plain_storage(tensor_of(object))) {
      if (tensor_of(object).device() == consumer.device->id()) {
        consumer.device->use_on(tensor_of(object).storage(), consumer.stream);
      }
    } else {
      call(hooks().use_on_current_stream, node.object, py::bool_(tracked), py::bool_(true));
    }
  }
}

Copy::Copy(Walk walk, const Spec& spec, Circumstances circumstances,
           std::shared_ptr<const File> file)
    : tally_(std::move(walk.tally)),
      rebuild_for_(circumstances.restore ? py::none() : spec.device),
      exclude_(spec.exclude),
      start_(current_stream_of(device_for(spec.destination.device))),
      tree_(std::move(walk.tree)),
      sources_(std::move(walk.sources)),
      moved_(std::move(walk.moved)),
      rendering_(std::move(walk.rendering)) {
  Device& target = *start_.device;
  const bool prefetching = spec.destination.always_copy;
  if (!prefetching) {
    refuse_capture(start_);
  }
  if (!moved_.empty() && !target.is_idle(start_.stream)) {
    moves_done_.push_back(target.record(start_.stream));
  }
  for (const c10::DeviceIndex index : walk.downloading) {
    Device& gpu = cuda_device(index);
    moves_done_.push_back(gpu.record(gpu.current_stream()));
  }
  Request request{.leaves = std::move(walk.leaves),
                  .options = spec.options,
                  .target = start_,
                  .file = std::move(file),
                  .settled = circumstances.settled,
                  .inference_mode = c10::InferenceMode::is_enabled(),
                  .in_callers_stream = circumstances.stream_is_idle,
                  .output_memory = std::move(walk.output_memory),
                  .device_work = std::move(walk.device_work),
                  .early = std::move(walk.early)};
  request.prefer_callers_pool = request.file || (spec.options.independent && !prefetching);
  std::shared_ptr<WriteWatch> watch;
  if (prefetching) {
    request.separation = Separation::kAtHandOver;
  } else if (!sources_.tensors.empty()) {
    watch = std::make_shared<WriteWatch>();
    request.on_staged = [watch] { WriteWatch::end_staging_soon(watch); };
  }
  if (target.is_host()) {
    Device* current = circumstances.cuda_in_use ? cuda_device_in_use() : nullptr;
    request.gpus = gpus_involved(request.leaves, current);
    if (prefetching ? request.downloads() : request.leaves.size() > 0) {
      std::ranges::for_each(request.gpus, refuse_capture);
    }
    request.pin_results_for = circumstances.pin_results ? current : nullptr;
  }
  sources_.storages.reserve(sources_.tensors.size());
  Engine& ours = engine();
  without_gil([&] { transfer_ = ours.start(std::move(request), circumstances.background); });
  if (transfer_->reads_sources()) {
    for (const py::object& tensor : sources_.tensors) {
      sources_.storages.push_back(tensor_of(tensor.ptr()).storage());  // This cannot throw.
    }
    watch_ = std::move(watch);
  }
}

void Copy::watch_sources() {
  if (!watch_) {
    return;
  }
  std::unordered_set<const void*> read_by_gpu;
  for (const Leaf& leaf : transfer_->leaves()) {
    if (leaf.flat && !leaf.packed &&
        (leaf.origin == Origin::kPinned || leaf.origin == Origin::kFilling)) {
      read_by_gpu.insert(leaf.data);
    }
  }
  if (transfer_->cheap() && transfer_->reached(Phase::kSent)) {
    watch_->end_staging();
  }
  for (const py::object& object : sources_.tensors) {
    const at::TensorBase& tensor = tensor_of(object.ptr());
    watch_->add(tensor, !read_by_gpu.contains(tensor.const_data_ptr()));
  }
}

Copy::~Copy() {
  if ((taken_ && !transfer_->reads_sources()) || transfer_->reached(Phase::kDone)) {
    transfer_->take_results();
    return;
  }
  if (start_.device->is_host() && !results_) {
    Engine& ours = engine();
    without_gil([&] { ours.drop_download(transfer_); });
  } else {
    without_gil([&] { Engine::abandon(transfer_); });
  }
}

void Copy::require_own_process() const {
  if (inherited()) {
    throw std::runtime_error("this copy was started before a fork, and belongs to the parent");
  }
}

void Copy::raise_if_written() {
  const void* written = watch_ ? watch_->look(transfer_->reads_sources()) : nullptr;
  if (written == nullptr) {
    return;
  }
  const LeafList& leaves = transfer_->leaves();
  const auto leaf = std::ranges::find(leaves, written, &Leaf::data);
  raise_at(tree_.path_to_leaf(leaf - leaves.begin()),
           std::make_exception_ptr(std::runtime_error(
               "this tensor was written while start_copy was reading it, so the copy may mix old "
               "and new values. Write to it after get(), or copy a clone")));
}

void Copy::raise_any_error() {
  raise_if_written();
  const std::exception_ptr error = transfer_->error();
  if (!error) {
    return;
  }
  wait_for(transfer_, Phase::kDone);
  // A traceback that lingers must not hold the batch's memory.
  transfer_->take_results();
  try {
    std::rethrow_exception(error);
  } catch (const LeafFailure& failure) {
    raise_at(tree_.path_to_leaf(failure.leaf()), failure.cause());
  }
}

void Copy::await_values() {
  wait_for(transfer_, Phase::kDone);
  for (const EventPtr& moved : moves_done_) {
    wait_for(*moved);
  }
}

Results& Copy::results() {
  if (!results_) {
    results_ = transfer_->take_results();
  }
  return *results_;
}

void Copy::build() {
  if (result_) {
    return;
  }
  raise_any_error();
  const TraceRange range("mtc_loader::rebuild");
  result_ = tree_.rebuild(results(), rebuild_for_);
  if (const std::shared_ptr<Rendering> rendering = std::move(rendering_)) {
    tally_.made_images = static_cast<int64_t>(rendering->made_images());
    tally_.decoded_files = static_cast<int64_t>(rendering->decoded_files());
    tally_.redone_images = std::ssize(rendering->left_to_pillow());
  }
}

void Copy::hand_to(const DeviceStream& consumer, bool tracked) {
  try {
    results().hand_to(consumer, !tracked && !handed_);  // Outputs never move twice.
  } catch (const LeafFailure& failure) {
    raise_at(tree_.path_to_leaf(failure.leaf()), failure.cause());
  }
  if (consumer.stream != start_.stream) {
    for (const py::object& leaf : moved_) {
      call(hooks().use_on_current_stream, leaf, py::bool_(tracked));
    }
  }
}

void Copy::send() {
  wait_for(transfer_, Phase::kSent);
  release_sources(false);
}

bool Copy::ready() {
  require_own_process();
  if (!transfer_->reached(Phase::kDone) || !std::ranges::all_of(moves_done_, &Event::done) ||
      (late_work_ && !late_work_->done())) {
    return false;
  }
  if (watch_) {
    watch_->end_staging();
  }
  raise_any_error();
  return true;
}

py::object Copy::peek() {
  require_own_process();
  wait_for(transfer_, Phase::kMade);
  build();
  return result_;
}

py::object Copy::get() {
  require_own_process();
  const DeviceStream consumer = current_stream_of(*start_.device);
  if (late_work_) {
    return get_after_late_work(consumer);
  }
  raise_if_written();
  const bool tracked = consumer.device->tracks_use();
  // Where it is safe, the structure is rebuilt while the last bytes travel.
  const bool early = tracked && !tree_.has_custom_nodes();
  if (early) {
    peek();
    hand_to(consumer, tracked);
  }
  wait_for(transfer_, Phase::kSent);
  release_sources(false);
  await_values();
  raise_any_error();
  if (!early) {
    hand_to(consumer, tracked);
    build();
  }
  if (tree_.has_late_work()) {
    note_late_work(consumer);
  }
  handed_ = true;
  tree_ = Tree();
  release_sources(false);
  return result_;
}

void Copy::note_late_work(const DeviceStream& consumer) {
  if (!consumer.device->is_capturing(consumer.stream)) {
    late_work_ = consumer.device->record(consumer.stream);
    late_stream_ = consumer.stream;
  }
}

py::object Copy::get_after_late_work(const DeviceStream& consumer) {
  await_values();
  raise_any_error();
  release_sources(false);
  if (consumer.stream != late_stream_) {
    if (!late_work_->done()) {
      consumer.device->wait(consumer.stream, *late_work_);
    }
    use_on(result_, consumer, consumer.device->tracks_use());
  }
  return result_;
}

void Copy::write_to(py::handle out) {
  const py::object batch = take();
  release_sources(false);
  result_ = write_out(batch, out, rebuild_for_, exclude_, start_);
  note_late_work(start_);
}

void Copy::prepare() {
  require_own_process();
  const bool needs_values = start_.device->is_host() || tree_.has_custom_nodes();
  try {
    if (!needs_values) {
      peek();
    }
    wait_for(transfer_, needs_values ? Phase::kDone : Phase::kSent);
    await_handover();
    // A container's own code may note an address, which must then be the final one.
    const bool must_wait = tree_.has_late_work() && !start_.device->is_host();
    const bool outputs_stay = !transfer_->scatters_at_hand_over() && start_.device->tracks_use();
    if (!must_wait && (!tree_.has_custom_nodes() || outputs_stay)) {
      build();
    }
  } catch (const std::exception&) {
    return;  // take() meets the same error, in its place in the order.
  }
}

void Copy::await_handover() {
  require_own_process();
  if (start_.device->is_host()) {
    await_values();
  } else {
    wait_for(transfer_, Phase::kSent);
  }
}

void Copy::order_before(const DeviceStream& consumer) {
  // Timing the wait for a small batch would take as long as the wait.
  const bool timed = tally_.bytes >= kMiB && !transfer_->reached(Phase::kDone);
  StopwatchPtr watch = timed ? consumer.device->start_stopwatch(consumer.stream) : nullptr;
  transfer_->make_wait(consumer);
  if (watch) {
    watch->stop();
    stream_wait_ = std::move(watch);
  }
  raise_any_error();
  if (consumer.stream != start_.stream) {
    for (const EventPtr& moved : moves_done_) {
      consumer.device->wait(consumer.stream, *moved);
    }
  }
  hand_to(consumer, consumer.device->tracks_use());
}

py::object Copy::take() {
  if (taken_) {
    throw std::logic_error("the result has been taken already");
  }
  await_handover();
  const DeviceStream consumer = current_stream_of(*start_.device);
  // An interrupted call may have queued the scatter in its stream, whose pool then has the outputs.
  if (tried_on_ && tried_on_ != consumer.stream) {
    consumer.device->wait(consumer.stream, *consumer.device->record(*tried_on_));
  }
  const bool is_retry = std::exchange(tried_on_, consumer.stream).has_value();
  if (!in_callers_stream() || consumer.stream != start_.stream) {
    order_before(consumer);
  }
  build();
  if (is_retry) {
    use_on(result_, consumer, consumer.device->tracks_use());
  }
  taken_ = true;
  tree_ = Tree();
  carriers_ = results().take_held_carriers();
  results_.reset();
  moved_.clear();
  return std::move(result_);
}

bool Copy::release_sources(bool wait) {
  require_own_process();
  if (wait) {
    wait_for(transfer_, Phase::kSent);
  }
  if (watch_ && transfer_->reached(Phase::kSent)) {
    watch_->end_staging();
  }
  if (transfer_->reads_sources()) {
    if (!wait) {
      return false;
    }
    wait_for(transfer_, Phase::kDone);
  }
  // The sources' destructors may release the GIL, so the member is emptied first.
  const Sources released = std::exchange(sources_, {});
  return true;
}

int Copy::traverse(visitproc visit, void* arg) const {
  for (const Node& node : tree_.nodes()) {
    Py_VISIT(node.key.ptr());
    Py_VISIT(node.object.ptr());
  }
  for (const auto* objects : {&sources_.tensors, &sources_.arrays, &moved_}) {
    for (const py::object& object : *objects) {
      Py_VISIT(object.ptr());
    }
  }
  Py_VISIT(result_.ptr());
  return 0;
}

double Copy::background_seconds() const {
  return transfer_->cheap() ? 0 : std::chrono::duration<double>(transfer_->staging_time()).count();
}

}  // namespace mtc
