#include "python/queue/queued_batch.h"

namespace mtc {

int QueuedBatch::traverse(visitproc visit, void* arg) const {
  Py_VISIT(batch.ptr());
  Py_VISIT(error.ptr());
  return copy ? copy->traverse(visit, arg) : 0;
}

}  // namespace mtc
