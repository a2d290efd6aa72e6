#pragma once

#include "python/entry.h"
#include "python/spec.h"

namespace mtc {

// Pulls small batches on the consumer's thread without the reader's Python, which is cold after a
// step and then takes longer than their copies. It does only what is usual, and leaves the rest of
// any other pull to the reader.
class Tap {
 public:
  // It serves while the thread has the grad modes and the stream that it has now, and for as long
  // as a pull takes `longest_pull` seconds on average. It `gathers` if it pulls a table's rows,
  // and `runs_users_code` if a sampler of the user's draws them.
  Tap(Spec spec, bool settled, double longest_pull, bool gathers, bool runs_users_code);

  bool suits_this_thread() const { return modes_ == modes_now(); }
  double longest_pull() const { return longest_pull_; }

  // Before a round of pulls. See Note [Uploads in the caller's stream].
  bool finds_stream_idle() const;
  // Follows Entry::read_from(). Returns whether the entry is ready to be posted.
  // It clears `stream_is_idle` once the batch's own code may have queued work.
  bool start_copy(Entry& entry, bool& stream_is_idle, bool takes_early) const;

 private:
  struct Modes {
    bool grad;
    bool inference;
    c10::Stream stream;

    bool operator==(const Modes&) const = default;
  };

  Modes modes_now() const;

  Spec spec_;
  bool settled_;
  double longest_pull_;
  bool gathers_;
  bool runs_users_code_;
  Modes modes_;
};

}  // namespace mtc
