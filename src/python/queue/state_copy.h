#pragma once

#include "python/base/hooks.h"

namespace mtc {

// A deep copy of a source's state, which shares with `earlier` every part that has not changed.
// `earlier` is None or a former result, which nobody has written to. Objects other than lists,
// tuples, dicts, sets and scalars go to `copy_other(object, earlier_object, memo)`, where `memo` is
// that of `copy.deepcopy`. Raises RecursionError for a state that is very deep, or holds itself.
py::object copy_state(py::handle state, py::handle earlier, py::handle copy_other);

}  // namespace mtc
