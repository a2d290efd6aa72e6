#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "sources/descriptor.h"
#include "sources/mapping.h"

namespace mtc {

// Note [Slots]
// Workers and trainers share one sparse, nameless file. It starts with a table of slots, each a
// range of the file with an owner word: zero when free, else a process id and a serial number.
// A worker takes a free slot, fills it, and sends a ticket. The trainer swaps that ticket's word
// for its own, and frees the slot when nothing reads it any more. Nobody ever waits for a slot:
// with none free, a worker adds one, so the file holds what is in flight. A slot whose owner has
// exited counts as free. A DataLoader lets a worker exit only when its messages have been read or
// will never be, and the ticket of a killed one is refused if its slot has been taken since.
// A slot that is far larger than any recent batch is taken first, and shrinks. Each time that a
// slot has to grow back, "recent" doubles, so sizes that alternate soon stop moving slots.

// Note [Finished batches]
// As a worker hands a slot over, it marks the slot with a number that no other batch of the file
// ever gets. The mark lasts until the slot is freed or taken again. A trainer may lease a marked
// slot, to read it before the ticket has come. No worker takes a leased slot, whoever owns it.

struct Ticket {
  uint32_t slot;
  uint64_t owner;
};

// The DataLoader worker that has filled a slot.
struct alignas(uint64_t) Maker {
  // Tells apart the sets of workers that share a file, such as those of two epochs.
  uint32_t group;
  uint32_t worker;
};

// See Note [Finished batches].
struct FinishedBatch {
  uint32_t slot;
  // It counts from 1, in the order in which the batches were finished.
  uint64_t number;
  Maker maker;
};

class SlotFile;

// The ownership of one slot. Freed on destruction, unless it was handed over.
class Slot {
 public:
  Slot(std::shared_ptr<SlotFile> file, Ticket ticket) : file_(std::move(file)), ticket_(ticket) {}
  ~Slot();
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  // Maps the slot if this process has not yet.
  Mapping& memory();
  Ticket ticket() const { return ticket_; }
  const std::shared_ptr<SlotFile>& file() const { return file_; }
  // Leaves the slot to whoever gets the ticket. With a maker, it marks the batch as finished.
  void hand_over(std::optional<Maker> maker = std::nullopt);
  // For a trainer: the mark that came with the ticket, if there was one.
  std::optional<FinishedBatch> mark() const;

 private:
  std::shared_ptr<SlotFile> file_;
  Ticket ticket_;
  std::shared_ptr<Mapping> memory_;
};

// Keeps a finished batch in its slot, without owning the slot.
class SlotLease {
 public:
  SlotLease(std::shared_ptr<SlotFile> file, uint32_t slot) : file_(std::move(file)), slot_(slot) {}
  ~SlotLease();
  SlotLease(const SlotLease&) = delete;
  SlotLease& operator=(const SlotLease&) = delete;

  // The same mapping that the slot's Slot gets.
  Mapping& memory();

 private:
  std::shared_ptr<SlotFile> file_;
  uint32_t slot_;
  std::shared_ptr<Mapping> memory_;
};

// One process's view of the file.
class SlotFile : public std::enable_shared_from_this<SlotFile> {
 public:
  static constexpr uint32_t kMaxSlots = 4096;

  // Returns the descriptor of a new, empty file. Some builds of Python cannot make one.
  static int create();

  // `fd` is new, or one that another SlotFile uses.
  explicit SlotFile(int fd);

  // For a worker. Throws std::system_error if the memory cannot be had.
  std::unique_ptr<Slot> take(int64_t bytes);
  // For a trainer.
  std::unique_ptr<Slot> redeem(Ticket ticket);

  // The batches that are marked just now.
  std::vector<FinishedBatch> finished() const;
  // Null if the batch has left its slot, or is leased already.
  std::unique_ptr<SlotLease> lease(const FinishedBatch& batch);

  // A count that grows with each mark and each call of announce(), in any process.
  uint32_t announcements() const;
  void announce();
  // Sleeps for as long as the count is `seen`. It may return early.
  void await_announcement(uint32_t seen) const;

  // Whether the workers should leave images deferred. Any process may change that, and a worker
  // that has not seen the change costs only time.
  bool wants_images() const;
  void want_images(bool wanted);

  // Gives the memory of every free slot back to the system, whoever else holds the file.
  void trim();

  // Whether Slot::memory() will be quick.
  bool has_mapped(uint32_t slot) const;

  // The memory that all slots hold, and the part that this process has page-locked.
  int64_t slot_bytes() const;
  int64_t pinned_bytes() const;

 private:
  friend class Slot;
  friend class SlotLease;
  struct Entry;
  struct Table;

  Table& table() const;
  uint64_t new_owner();
  template <typename Suits>
  std::unique_ptr<Slot> take_free(Suits suits);
  std::optional<FinishedBatch> mark_of(uint32_t slot) const;
  int64_t note_demand(int64_t bytes);
  void empty(Entry& entry);
  void resize(Entry& entry, int64_t bytes);
  std::shared_ptr<Mapping> map(uint32_t slot);
  void free(Ticket ticket);

  Descriptor fd_;
  int process_;
  Mapping header_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Mapping>> mappings_;
};

}  // namespace mtc
