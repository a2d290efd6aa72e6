#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "plan/leaf.h"
#include "python/hooks.h"

namespace mtc {

// Stands in a batch for `torch.stack([table[row] for row in rows])`, which staging then gathers.
class Rows {
 public:
  // One for each table. None unless the rows are in range, and the tables are plain tensors in host
  // memory whose stacks would be row-major. The rows are a list of ints, or a buffer of int64.
  static py::object of(const py::tuple& tables, py::handle rows);

  // For a Subset's list: the bytes of `[chosen[row] for row in rows]` as int64. None unless
  // each row is in range, and finds an int there that is not negative.
  static py::object among(const py::list& chosen, py::handle rows);

  // It lasts as long as this object, and the table's memory.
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
