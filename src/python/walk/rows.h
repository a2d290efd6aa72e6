#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plan/leaf.h"
#include "python/base/hooks.h"

namespace mtc {

// Stands in a batch for `torch.stack([table[row] for row in rows])`, which staging then gathers.
class Rows {
 public:
  // Returns a list with one Rows for each table. The result is None unless the rows are in range,
  // and the tables are plain tensors in host memory whose stacks would be row-major. The rows are a
  // list of ints, or a buffer of int64.
  static py::object of(const py::tuple& tables, py::handle rows);

  // Applies a Subset's list of indices, and returns the bytes of `[chosen[row] for row in rows]` as
  // int64. The result is None unless each row is in range and picks an int that is not negative.
  static py::object among(const py::list& chosen, py::handle rows);

  // The view is valid for as long as this object and the table's memory live.
  ArrayView view() const;
  const py::object& table() const { return table_; }

 private:
  Rows(py::object table, std::shared_ptr<const std::vector<int64_t>> rows);

  py::object table_;
  std::shared_ptr<const std::vector<int64_t>> rows_;
  std::vector<int64_t> table_sizes_;
  std::vector<int64_t> sizes_;
};

}  // namespace mtc
