#pragma once

#include <memory>

#include "python/base/hooks.h"

namespace at {
class ThreadLocalState;
}  // namespace at

namespace mtc {

// What PyTorch keeps for the thread that makes this: grad and inference mode, autocast, function
// and dispatch modes (the default device among them), and saved-tensor hooks.
class TorchThreadState {
 public:
  TorchThreadState();

  // Calls the function under that state, on any thread.
  void run(py::handle function) const;

 private:
  std::shared_ptr<const at::ThreadLocalState> state_;
};

}  // namespace mtc
