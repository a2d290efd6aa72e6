#include "sources/slot_file.h"

#include <linux/futex.h>
#include <linux/memfd.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <stdexcept>
#include <utility>

#include "plan/limits.h"

namespace mtc {

// Only a slot's owner writes its range. Others read it as a hint.
struct SlotFile::Entry {
  std::atomic<uint64_t> owner;
  std::atomic<int64_t> offset;
  std::atomic<int64_t> capacity;
  // See Note [Finished batches]. The number is zero without a mark, and is written last.
  std::atomic<uint64_t> number;
  std::atomic<Maker> maker;
  // An owner word, for the holder of the lease.
  std::atomic<uint64_t> lessee;
};

// All zeros is the empty table.
struct SlotFile::Table {
  std::atomic<uint32_t> slots;
  std::atomic<uint32_t> serial;
  std::atomic<int64_t> used_bytes;
  std::atomic<uint64_t> last_number;
  // A futex.
  std::atomic<uint32_t> announcements;
  std::atomic<bool> wants_images;
  // These only steer sizes, so workers may race on them.
  std::atomic<int64_t> takes_in_window;
  std::atomic<int64_t> peak_in_window;
  std::atomic<int64_t> peak_in_last_window;
  std::atomic<int64_t> shrunk_from;
  std::atomic<uint32_t> window_doublings;
  std::array<Entry, kMaxSlots> entries;
};

namespace {

// A multiple of every page size.
constexpr int64_t kGranule = 64 * kKiB;
constexpr int64_t kTableBytes = 4 * kGranule;
constexpr int64_t kFirstWindow = 128;
constexpr uint32_t kMostDoublings = 20;

// Claims the memory now: a failure at first touch would be a bus error.
int commit(int fd, int64_t offset, int64_t bytes) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(offset + bytes, limit.rlim_cur)) {
    errno = EFBIG;  // Trying would raise SIGXFSZ.
    throw_errno("cannot allocate shared memory");
  }
  while (fallocate(fd, 0, offset, bytes) != 0) {
    if (errno != EINTR) {
      throw_errno("cannot allocate shared memory");
    }
  }
  return fd;
}

bool is_vacant(uint64_t owner) {
  return owner == 0 || (kill(static_cast<pid_t>(owner >> 32U), 0) != 0 && errno == ESRCH);
}

}  // namespace

Slot::~Slot() {
  if (file_) {
    file_->free(ticket_);
  }
}

void Slot::hand_over(std::optional<Maker> maker) {
  if (!file_) {
    return;
  }
  SlotFile::Entry& entry = file_->table().entries.at(ticket_.slot);
  if (maker) {
    entry.maker = *maker;
    entry.number = ++file_->table().last_number;
    file_->announce();
  }
  // The owner word was last written before the slot was filled. Writing it again releases the
  // bytes to redeem(), which acquires that word. Arm would otherwise allow a stale read.
  entry.owner.fetch_add(0, std::memory_order_release);
  file_.reset();
}

std::optional<FinishedBatch> Slot::mark() const {
  return file_->mark_of(ticket_.slot);
}

Mapping& Slot::memory() {
  if (!memory_) {
    memory_ = file_->map(ticket_.slot);
  }
  return *memory_;
}

SlotLease::~SlotLease() {
  if (file_->process_ == getpid()) {
    file_->table().entries.at(slot_).lessee = 0;
  }
}

Mapping& SlotLease::memory() {
  if (!memory_) {
    memory_ = file_->map(slot_);
  }
  return *memory_;
}

int SlotFile::create() {
  // By its number, as conda's compilers target a C library that has no wrapper for it.
  const auto fd = static_cast<int>(syscall(SYS_memfd_create, "mtc_loader", MFD_CLOEXEC));
  if (fd < 0) {
    throw_errno("cannot create shared memory");
  }
  return fd;
}

SlotFile::SlotFile(int fd)
    : fd_(fd), process_(getpid()), header_(commit(fd_.get(), 0, kTableBytes), 0, kTableBytes) {
  static_assert(sizeof(Table) <= kTableBytes);
  static_assert(std::atomic<Maker>::is_always_lock_free);
}

SlotFile::Table& SlotFile::table() const {
  return *reinterpret_cast<Table*>(header_.data());
}

uint64_t SlotFile::new_owner() {
  return (static_cast<uint64_t>(process_) << 32U) | table().serial.fetch_add(1);
}

template <typename Suits>
std::unique_ptr<Slot> SlotFile::take_free(Suits suits) {
  const uint32_t slots = std::min(table().slots.load(), kMaxSlots);
  for (uint32_t slot = 0; slot < slots; ++slot) {
    Entry& entry = table().entries.at(slot);
    uint64_t owner = entry.owner.load();
    if (!suits(slot, entry, owner) || !is_vacant(owner) || !is_vacant(entry.lessee)) {
      continue;
    }
    const Ticket ticket{.slot = slot, .owner = new_owner()};
    if (entry.owner.compare_exchange_strong(owner, ticket.owner)) {
      auto taken = std::make_unique<Slot>(shared_from_this(), ticket);
      // lease() writes and reads these two in the other order, so one of the two calls gives way.
      entry.number = 0;
      if (is_vacant(entry.lessee)) {
        return taken;
      }
    }
  }
  return nullptr;
}

// Returns the largest recent batch.
int64_t SlotFile::note_demand(int64_t bytes) {
  Table& shared = table();
  int64_t shrunk_from = shared.shrunk_from;
  if (shrunk_from > 0 && bytes > shrunk_from / 2 &&
      shared.shrunk_from.compare_exchange_strong(shrunk_from, 0)) {
    ++shared.window_doublings;
  }
  const int64_t window = kFirstWindow << std::min(shared.window_doublings.load(), kMostDoublings);
  int64_t takes = ++shared.takes_in_window;
  if (takes >= window && shared.takes_in_window.compare_exchange_strong(takes, 0)) {
    shared.peak_in_last_window = shared.peak_in_window.exchange(0);
  }
  int64_t peak = shared.peak_in_window;
  while (peak < bytes && !shared.peak_in_window.compare_exchange_weak(peak, bytes)) {
  }
  return std::max({bytes, peak, shared.peak_in_last_window.load()});
}

std::unique_ptr<Slot> SlotFile::take(int64_t bytes) {
  const int64_t peak = note_demand(bytes);
  const auto is_oversized = [&](const Entry& entry) { return entry.capacity > (4 * peak) + kMiB; };
  // It shrinks as it is used, since only its next batch makes the trainer unlock the old range.
  std::unique_ptr<Slot> slot =
      take_free([&](uint32_t, const Entry& entry, uint64_t) { return is_oversized(entry); });
  if (!slot) {
    // Mapping a slot costs about as much as filling it, so a worker keeps to those that it knows.
    slot = take_free([&](uint32_t index, const Entry& entry, uint64_t owner) {
      return owner == 0 && entry.capacity >= bytes && has_mapped(index);
    });
  }
  if (!slot) {
    slot =
        take_free([&](uint32_t, const Entry& entry, uint64_t) { return entry.capacity >= bytes; });
  }
  while (!slot) {
    slot = take_free([](uint32_t, const Entry&, uint64_t) { return true; });
    uint32_t slots = table().slots.load();
    if (!slot && slots >= kMaxSlots) {
      throw std::system_error(ENOSPC, std::generic_category(), "all 4,096 slots are in use");
    }
    if (!slot) {
      table().slots.compare_exchange_strong(slots, slots + 1);
    }
  }
  Entry& entry = table().entries.at(slot->ticket().slot);
  if (is_oversized(entry)) {
    table().shrunk_from = entry.capacity.load();
    empty(entry);
    resize(entry, peak);
  } else if (entry.capacity < bytes) {
    resize(entry, bytes);
  }
  return slot;
}

void SlotFile::trim() {
  if (process_ != getpid()) {
    return;
  }
  const auto holds_memory = [](uint32_t, const Entry& entry, uint64_t) {
    return entry.capacity > 0;
  };
  while (const std::unique_ptr<Slot> slot = take_free(holds_memory)) {
    const uint32_t index = slot->ticket().slot;
    std::shared_ptr<Mapping> mapping;
    if (const std::scoped_lock lock(mutex_); index < mappings_.size()) {
      mapping.swap(mappings_[index]);
    }
    mapping.reset();
    empty(table().entries.at(index));
  }
}

void SlotFile::empty(Entry& entry) {
  if (const int64_t capacity = entry.capacity.exchange(0); capacity > 0) {
    fallocate(fd_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, entry.offset, capacity);
  }
}

// Moves the slot to a new range. The offset then tells other processes that their mapping is stale.
void SlotFile::resize(Entry& entry, int64_t bytes) {
  // A slot that has been outgrown will probably be again.
  const int64_t capacity = round_up(bytes + (bytes / (entry.capacity > 0 ? 4 : 16)), kGranule);
  empty(entry);
  entry.offset = kTableBytes + table().used_bytes.fetch_add(capacity);
  commit(fd_.get(), entry.offset, capacity);
  entry.capacity = capacity;
}

std::unique_ptr<Slot> SlotFile::redeem(Ticket ticket) {
  const Ticket ours{.slot = ticket.slot, .owner = new_owner()};
  if (ticket.slot >= kMaxSlots || ticket.owner == 0 ||
      !table().entries.at(ticket.slot).owner.compare_exchange_strong(ticket.owner, ours.owner)) {
    throw std::runtime_error("a packed batch is gone: the DataLoader worker that made it died");
  }
  return std::make_unique<Slot>(shared_from_this(), ours);
}

std::optional<FinishedBatch> SlotFile::mark_of(uint32_t slot) const {
  const Entry& entry = table().entries.at(slot);
  const FinishedBatch batch{.slot = slot, .number = entry.number, .maker = entry.maker};
  return batch.number == 0 ? std::nullopt : std::optional(batch);
}

std::vector<FinishedBatch> SlotFile::finished() const {
  std::vector<FinishedBatch> batches;
  const uint32_t slots = std::min(table().slots.load(), kMaxSlots);
  for (uint32_t slot = 0; slot < slots; ++slot) {
    if (const std::optional<FinishedBatch> batch = mark_of(slot)) {
      batches.push_back(*batch);
    }
  }
  return batches;
}

std::unique_ptr<SlotLease> SlotFile::lease(const FinishedBatch& batch) {
  Entry& entry = table().entries.at(batch.slot);
  uint64_t lessee = entry.lessee;
  if (!is_vacant(lessee) || !entry.lessee.compare_exchange_strong(lessee, new_owner())) {
    return nullptr;
  }
  auto lease = std::make_unique<SlotLease>(shared_from_this(), batch.slot);
  return entry.number == batch.number ? std::move(lease) : nullptr;
}

bool SlotFile::wants_images() const {
  return table().wants_images;
}

void SlotFile::want_images(bool wanted) {
  table().wants_images = wanted;
}

uint32_t SlotFile::announcements() const {
  return table().announcements;
}

void SlotFile::announce() {
  ++table().announcements;
  syscall(SYS_futex, &table().announcements, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void SlotFile::await_announcement(uint32_t seen) const {
  syscall(SYS_futex, &table().announcements, FUTEX_WAIT, seen, nullptr, nullptr, 0);
}

std::shared_ptr<Mapping> SlotFile::map(uint32_t slot) {
  const Entry& entry = table().entries.at(slot);
  std::shared_ptr<Mapping> stale;  // Unlocking is slow, so it outlives the lock.
  const std::scoped_lock lock(mutex_);
  mappings_.resize(std::max<size_t>(mappings_.size(), slot + 1));
  std::shared_ptr<Mapping>& mapping = mappings_[slot];
  if (!mapping || mapping->offset() != entry.offset) {
    stale.swap(mapping);
    mapping = std::make_shared<Mapping>(fd_.get(), entry.offset, entry.capacity);
  }
  return mapping;
}

bool SlotFile::has_mapped(uint32_t slot) const {
  const std::scoped_lock lock(mutex_);
  return slot < mappings_.size() && mappings_[slot] &&
         mappings_[slot]->offset() == table().entries.at(slot).offset;
}

void SlotFile::free(Ticket ticket) {
  Entry& entry = table().entries.at(ticket.slot);
  if (process_ == getpid() && entry.owner == ticket.owner) {
    entry.number = 0;
    entry.owner = 0;
  }
}

int64_t SlotFile::slot_bytes() const {
  int64_t bytes = 0;
  for (const Entry& entry : table().entries) {
    bytes += entry.capacity;
  }
  return bytes;
}

int64_t SlotFile::pinned_bytes() const {
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const std::shared_ptr<Mapping>& mapping : mappings_) {
    bytes += mapping && mapping->pinned() ? mapping->bytes() : 0;
  }
  return bytes;
}

}  // namespace mtc
